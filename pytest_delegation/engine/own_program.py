"""Findings of a program that the user's own export script has lowered."""

import copy
import os
from pathlib import Path
from typing import Any

from executorch.exir import ExecutorchProgramManager

from ..backends.protocol import Target
from ..graphs import pte
from ..graphs.dataflow import find_fallbacks
from ..graphs.lowered import read_graph
from ..records.errors import DelegationSetupError
from ..records.result import Findings
from .lower import serialize
from .managers import manager_in
from .serialized import with_serialized

# The formats' identifiers, without their version digits.
_PTE, _BUNDLED_PTE = b"ET", b"BP"


def read_manager(given: Any, target: Target, quantized_io: bool) -> Findings:
    if (manager := manager_in(given)) is None:
        raise DelegationSetupError(
            "assert_fully_delegated takes an EdgeProgramManager, an ExecutorchProgramManager, an "
            f"ExportSession or the path of a .pte, not {type(given).__name__}. "
            "For a model, use delegation.check."
        )
    programs = {name: manager.exported_program(name) for name in sorted(manager.methods)}
    methods = {name: read_graph(program, target, Path.cwd()) for name, program in programs.items()}
    findings = find_fallbacks(
        methods, quantized_io=quantized_io, has_delegates=target.has_delegates
    )
    if not isinstance(manager, ExecutorchProgramManager):
        try:
            manager = serialize(copy.deepcopy(manager))
        except Exception:
            # It may need the script's own config. A budget that needs the `.pte` then says so.
            return findings
    return with_serialized(findings, manager.executorch_program, len(manager.buffer), target)


def read_pte_file(path: str | os.PathLike[str], target: Target, quantized_io: bool) -> Findings:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise DelegationSetupError(f"Cannot read the .pte file {path}: {error.strerror}.") from None
    if data[4:6] not in (_PTE, _BUNDLED_PTE):
        raise DelegationSetupError(
            f"{path} is not an ExecuTorch .pte file: it lacks the format's identifier. "
            "Write it from to_executorch().buffer; if Git LFS holds it, run git lfs pull."
        )
    try:
        if data[4:6] == _BUNDLED_PTE:
            data = pte.unbundled(data)
        program = pte.deserialize(data)
        methods = {plan.name: pte.read_plan(plan, target) for plan in pte.computing_plans(program)}
        findings = find_fallbacks(
            methods, quantized_io=quantized_io, has_delegates=target.has_delegates
        )
        return with_serialized(findings, program, len(data), target)
    except DelegationSetupError:
        raise
    except Exception as error:
        raise DelegationSetupError(
            f"{path} is a truncated or damaged .pte file, or one from a newer ExecuTorch "
            f"({type(error).__name__}). Export it again."
        ) from error
