"""Judge a program that the user's own export script made."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..backends import resolve_target
from ..gate.budgets import USE_LOWER, require_measured_budgets
from ..gate.verdict import judge
from ..isolation.blame import our_bugs_named
from ..isolation.output import muted
from ..records.arguments import with_arguments_checked
from ..records.errors import DelegationSetupError, require_known, unchecked_result
from ..records.figures import lacks_entry
from ..records.policy import PROGRAM_BUDGETS, Policy
from ..records.result import Result
from ..report.failure import describe_failure
from .keys import MARKER_KEYS, parse_keys
from .passing import require_passed
from .plan import build_policy, require_measurable
from .running_test import RunningTest, running_test

if TYPE_CHECKING:
    from ..backends import Backend, EthosU
    from ..backends.protocol import Target


@with_arguments_checked
def assert_fully_delegated(
    program: Any,
    *,
    target: str | EthosU | Backend | None = None,
    allow: Mapping[str, int] | None = None,
    quantized_io: bool = False,
    **budgets: int | None,
) -> Result:
    """Judge every method of a program manager, an `ExportSession`, or a `.pte` or `.bpte` file.

    `budgets` are `max_ram`, `max_pte`, `max_sram`, `max_flash` and `max_delegates`. In a marked
    test, the marker gives the defaults of these, of `target` and of `allow`.

    Raises `DelegationError` if an op that `allow` does not cover is outside the target's delegates,
    if a delegate was compiled for another board, or if a budget is exceeded.
    """
    __tracebackhide__ = True
    test, board = running_test(), None
    try:
        board = _target(target, test)
        own = _policy(allow, quantized_io, budgets)
        marked = test.policy if test.target and test.target.id == board.id else Policy()
        policy = replace(own, allow=marked.allow) if allow is None else own
        result = judge_program(program, board, policy, quantized_io, marked.budgets)
    except DelegationSetupError as error:
        name = board.id if board else None
        test.results.append(unchecked_result(error, target=name, layout=None, model=_name(program)))
        raise
    if test.against_baseline:
        result = test.against_baseline(result)
    test.results.append(result)
    if lacks_entry(result):
        raise DelegationSetupError(describe_failure(result))
    require_passed(result, strict=test.strict)
    return result


def _target(given: object, test: RunningTest) -> Target:
    """In a marked test, the NPU's name and the case's id both stand for the marker's board."""
    if test.target and given in (None, test.target.name, test.target.id):
        return test.target
    if given is None:
        raise DelegationSetupError(
            'assert_fully_delegated needs a target: write target="ethos-u55-128".'
        )
    return resolve_target(given)


def _policy(allow: object, quantized_io: bool, budgets: Mapping[str, object]) -> Policy:
    for name in budgets:
        if name == "max_regression":
            raise DelegationSetupError("Set max_regression in the marker, or in the ini file.")
        if name in MARKER_KEYS and name not in PROGRAM_BUDGETS:
            raise DelegationSetupError(
                f"{name} cannot be checked on a finished program. {USE_LOWER}."
            )
        require_known("argument", name, ("target", "allow", "quantized_io", *PROGRAM_BUDGETS))
    if quantized_io not in (True, False, None):
        raise DelegationSetupError(f"quantized_io must be True or False, not {quantized_io!r}.")
    return build_policy(parse_keys({"allow": allow, **budgets}))


def judge_program(
    program: Any,
    target: Target,
    policy: Policy,
    quantized_io: bool,
    markers_budgets: Mapping[str, int] | None = None,
) -> Result:
    """Another check of the test may cover a marker's budget, so those need no figure here."""
    from ..isolation.global_state import global_state_restored

    require_measurable(target, policy.budgets)
    policy = policy.with_budgets(target.budgets)
    try:
        with our_bugs_named(), global_state_restored(), muted():
            # In here, because importing ExecuTorch prints and changes global state.
            from ..engine.own_program import read_manager, read_pte_file

            read = read_pte_file if _is_file(program) else read_manager
            findings = read(program, target, quantized_io)
    except DelegationSetupError:
        raise
    except Exception as error:
        # A tool or the machine has failed, which says nothing about the program.
        raise DelegationSetupError(
            f"{_name(program)} could not be checked. {type(error).__name__}: {error}"
        ) from error
    held_to = replace(policy, budgets={**(markers_budgets or {}), **policy.budgets})
    result = judge(findings, held_to, target=target.id, device=target.device)
    require_measured_budgets(result, policy.budgets)
    return replace(result, model=_name(program))


def _is_file(program: object) -> bool:
    return isinstance(program, str | os.PathLike)


def _name(program: Any) -> str:
    return Path(program).name if _is_file(program) else type(program).__name__
