"""Judge a program that the user's own export script made."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..backends import resolve_target
from ..gate.verdict import judge
from ..records.errors import DelegationError, DelegationSetupError
from ..records.policy import Policy
from ..records.result import Findings, Result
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
    from ..isolation.global_state import global_state_restored
    from ..isolation.output import muted

    backend = resolve_target(target)
    policy = Policy(allow=parse_allow({} if allow is None else allow))
    is_file = isinstance(program, str | os.PathLike)
    with global_state_restored(), muted():
        findings = (_read_file if is_file else _read_manager)(program, backend, quantized_io)
    name = Path(program).name if is_file else type(program).__name__
    result = judge(findings, policy, target=backend.id, device=backend.device)
    result = replace(result, model=name)
    if result.status != "delegated":
        raise DelegationError(describe_failure(result), result)
    return result


def _read_manager(manager: Any, target: Target, quantized_io: bool) -> Findings:
    from executorch.exir import EdgeProgramManager, ExecutorchProgramManager

    from ..graphs.dataflow import find_fallbacks
    from ..graphs.lowered import read_graph

    if not isinstance(manager, EdgeProgramManager | ExecutorchProgramManager):
        raise DelegationSetupError(
            "assert_fully_delegated takes an EdgeProgramManager, an ExecutorchProgramManager or "
            f"the path of a .pte, not {type(manager).__name__}. For a model, use delegation.check."
        )
    programs = {name: manager.exported_program(name) for name in sorted(manager.methods)}
    methods = {
        name: read_graph(program, target.why_foreign, Path.cwd())
        for name, program in programs.items()
    }
    findings = find_fallbacks(methods, quantized_io=quantized_io)
    if isinstance(manager, ExecutorchProgramManager):
        return _with_interface(findings, manager.executorch_program)
    return findings


def _read_file(path: str | os.PathLike[str], target: Target, quantized_io: bool) -> Findings:
    from ..graphs import pte
    from ..graphs.dataflow import find_fallbacks

    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise DelegationSetupError(f"Cannot read the .pte file {path}: {error.strerror}.") from None
    if data[4:6] != b"ET":
        raise DelegationSetupError(
            f"{path} is not an ExecuTorch .pte file: it lacks the format's identifier. "
            "Write it from to_executorch().buffer; if Git LFS holds it, run git lfs pull."
        )
    try:
        program = pte.deserialize(data)
        methods = {
            plan.name: pte.read_plan(plan, target.why_foreign)
            for plan in pte.computing_plans(program)
        }
        return _with_interface(find_fallbacks(methods, quantized_io=quantized_io), program)
    except Exception as error:
        raise DelegationSetupError(
            f"{path} is a truncated or damaged .pte file, or one from a newer ExecuTorch "
            f"({type(error).__name__}). Export it again."
        ) from error


def _with_interface(findings: Findings, program: Any) -> Findings:
    from ..graphs import pte

    findings = replace(findings, kernels=pte.kernels(program))
    plans = sorted(pte.computing_plans(program), key=lambda plan: plan.name != "forward")
    for plan in plans[:1]:
        inputs, outputs = pte.tensors(plan, plan.inputs), pte.tensors(plan, plan.outputs)
        findings = replace(findings, program_inputs=inputs, program_outputs=outputs)
    return findings
