"""Findings of a program that the user's own export script has lowered."""

import copy
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from executorch.exir import ExecutorchProgramManager

from ..backends.protocol import Target
from ..graphs import pte
from ..graphs.dataflow import find_fallbacks
from ..graphs.lowered import read_graph
from ..isolation.child import Child
from ..records.errors import DamagedProgram, DelegationSetupError, StageFailure
from ..records.result import Findings
from ..records.settings import DEFAULT_TIMEOUT
from .lower import serialize
from .managers import manager_in
from .serialized import Pte, pte_of, read_pte
from .stage_errors import errors_blamed_on

# The formats' identifiers, without their version digits.
_PTE, _BUNDLED_PTE = b"ET", b"BP"
_OWN_CONFIG = (
    "The program was serialized with the default config, since only that shows what the device "
    "runs. If it needs another, pass what your own to_executorch() returns."
)


def read_manager(given: Any, target: Target, quantized_io: bool) -> Findings:
    if (manager := manager_in(given)) is None:
        raise DelegationSetupError(
            "assert_fully_delegated takes an EdgeProgramManager, an ExecutorchProgramManager, an "
            f"ExportSession or the path of a .pte, not {type(given).__name__}. "
            "For a model, use delegation.check."
        )
    if not isinstance(manager, ExecutorchProgramManager):
        edge = copy.deepcopy(manager)
        try:
            with errors_blamed_on("serialize", Path.cwd()):
                manager = serialize(edge)
        except StageFailure as failure:
            if failure.error.inconclusive:
                raise DelegationSetupError(failure.error.message) from failure
            error = replace(failure.error, message=f"{failure.error.message}\n{_OWN_CONFIG}")
            return replace(_read_edge(manager, target, quantized_io), error=error)
    return _read(pte_of(manager), target, quantized_io)


def _read(file: Pte, target: Target, quantized_io: bool) -> Findings:
    # The child starts only if there is a CPU op to try.
    with closing(Child(DEFAULT_TIMEOUT)) as child:
        return read_pte(file, target, child, Path.cwd(), quantized_io=quantized_io)


def _read_edge(edge: Any, target: Target, quantized_io: bool) -> Findings:
    programs = {name: edge.exported_program(name) for name in sorted(edge.methods)}
    methods = {name: read_graph(program, target, Path.cwd()) for name, program in programs.items()}
    return find_fallbacks(methods, quantized_io=quantized_io, has_delegates=target.has_delegates)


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
        return _read(Pte(pte.deserialize(data), len(data), graphs={}), target, quantized_io)
    except DamagedProgram as error:
        raise DelegationSetupError(
            f"{path} is a truncated or damaged .pte file, or one from another ExecuTorch "
            f"({error}). Export it again."
        ) from error
