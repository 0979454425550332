"""Judge a program that the user's own export script made."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..backends import resolve_target
from ..gate.verdict import judge
from ..isolation.blame import our_bugs_named
from ..isolation.output import muted
from ..records.errors import DelegationError
from ..records.policy import Policy
from ..records.result import Result
from ..report.failure import describe_failure
from .keys import parse_allow

if TYPE_CHECKING:
    from ..backends import EthosU
    from ..backends.protocol import Target


def assert_fully_delegated(
    program: Any,
    *,
    target: str | EthosU,
    allow: Mapping[str, int] | None = None,
    quantized_io: bool = False,
) -> Result:
    """Judge every method of an `EdgeProgramManager`, `ExecutorchProgramManager` or `.pte` path.

    Raises `DelegationError` if an op that `allow` does not cover is outside the target's delegates.
    """
    __tracebackhide__ = True
    policy = Policy(allow=parse_allow({} if allow is None else allow))
    result = judge_program(program, resolve_target(target), policy, quantized_io=quantized_io)
    if result.status != "delegated":
        raise DelegationError(describe_failure(result), result)
    return result


def judge_program(program: Any, target: Target, policy: Policy, *, quantized_io: bool) -> Result:
    from ..isolation.global_state import global_state_restored

    is_file = isinstance(program, str | os.PathLike)
    with our_bugs_named(), global_state_restored(), muted():
        # In here, because importing ExecuTorch prints and changes global state.
        from ..engine.own_program import read_manager, read_pte_file

        findings = (read_pte_file if is_file else read_manager)(program, target, quantized_io)
    result = judge(findings, policy, target=target.id, device=target.device)
    return replace(result, model=Path(program).name if is_file else type(program).__name__)
