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
from ..records.errors import DelegationError, DelegationSetupError, require_known
from ..records.policy import PROGRAM_BUDGETS, Policy
from ..records.recipe import Recipe
from ..records.result import Result
from ..report.failure import describe_failure
from .keys import MARKER_KEYS, parse_keys
from .plan import build_policy, require_measurable

if TYPE_CHECKING:
    from ..backends import EthosU
    from ..backends.protocol import Target


def assert_fully_delegated(
    program: Any,
    *,
    target: str | EthosU,
    allow: Mapping[str, int] | None = None,
    quantized_io: bool = False,
    **budgets: int | None,
) -> Result:
    """Judge every method of a program manager, an `ExportSession`, or a `.pte` or `.bpte` file.

    `budgets` are `max_ram`, `max_pte`, `max_sram`, `max_flash` and `max_delegates`.

    Raises `DelegationError` if an op that `allow` does not cover is outside the target's delegates,
    if a delegate was compiled for another board, or if a budget is exceeded.
    """
    __tracebackhide__ = True
    for name in budgets:
        if name in MARKER_KEYS and name not in PROGRAM_BUDGETS:
            raise DelegationSetupError(
                f"{name} cannot be checked on a finished program. {USE_LOWER}."
            )
        require_known("argument", name, ("target", "allow", "quantized_io", *PROGRAM_BUDGETS))
    Recipe(quantized_io=quantized_io).require_valid()
    policy = build_policy(parse_keys({"allow": allow, **budgets}))
    result = judge_program(program, resolve_target(target), policy, quantized_io=quantized_io)
    if result.status != "delegated":
        raise DelegationError(describe_failure(result), result)
    return result


def judge_program(program: Any, target: Target, policy: Policy, *, quantized_io: bool) -> Result:
    from ..isolation.global_state import global_state_restored

    require_measurable(target, policy.budgets)
    policy = policy.with_budgets(target.budgets)
    is_file = isinstance(program, str | os.PathLike)
    with our_bugs_named(), global_state_restored(), muted():
        # In here, because importing ExecuTorch prints and changes global state.
        from ..engine.own_program import read_manager, read_pte_file

        findings = (read_pte_file if is_file else read_manager)(program, target, quantized_io)
    result = judge(findings, policy, target=target.id, device=target.device)
    require_measured_budgets(result, policy.budgets)
    return replace(result, model=Path(program).name if is_file else type(program).__name__)
