"""A finished program: open it in any of its forms, judge what it shows, and run it."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from executorch.exir import ExecutorchProgramManager

from ..backends.on_host import HostProgram, lacks_data
from ..backends.target import Target
from ..errors import DamagedProgram, DelegationSetupError, StageFailure
from ..findings import Findings, ProgramRun
from ..graphs import pte
from ..graphs.bpte import Vector, read_bpte
from ..graphs.exported import programs_of
from ..isolation.child import Child
from ..numerics.alone import run_alone
from ..numerics.program_run import with_program_run
from ..options import Options
from ..placement.dataflow import find_fallbacks
from ..placement.graph import read_graph
from ..runtime.calls import BUNDLED_PTE, PTE, Finished, NotRunnable
from ..runtime.cpu import SkippingCpu
from ..stage_errors import errors_blamed_on
from .program import Pte, manager_in, ptds_of, read_pte, to_executorch

_OWN_CONFIG = (
    "The program was serialized with the default config, since only that shows what the device "
    "runs. If it needs another, pass what your own to_executorch() returns."
)


def open_program(given: Any) -> Finished:
    """Raises a `StageFailure` for an `EdgeProgramManager` that cannot be serialized."""
    if isinstance(given, str | os.PathLike):
        return _open_file(Path(given))
    if (manager := manager_in(given)) is None:
        raise DelegationSetupError(
            "A finished program is an EdgeProgramManager, an ExecutorchProgramManager, an "
            f"ExportSession or the path of a .pte, not {type(given).__name__}. "
            "For a model, use delegation.check."
        )
    if not isinstance(manager, ExecutorchProgramManager):
        manager = _serialized(copy.deepcopy(manager))
    ptds, graphs = ptds_of(manager), programs_of(manager)
    file = pte.open_file(manager.buffer, ptds)
    return Finished(type(given).__name__, manager.buffer, lambda: file, ptds, graphs)


def open_or_refuse(given: Any) -> Finished:
    try:
        return open_program(given)
    except StageFailure as failure:
        raise DelegationSetupError(failure.error.message) from failure


def _serialized(edge: Any) -> Any:
    try:
        with errors_blamed_on("serialize", Path.cwd()):
            return to_executorch(edge)
    except StageFailure as failure:
        if failure.error.inconclusive:
            raise DelegationSetupError(failure.error.message) from failure
        error = replace(failure.error, message=f"{failure.error.message}\n{_OWN_CONFIG}")
        raise StageFailure(error) from failure


def _open_file(path: Path) -> Finished:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DelegationSetupError(f"Cannot read the .pte file {path}: {error.strerror}.") from None
    if data[4:6] not in (PTE, BUNDLED_PTE):
        raise DelegationSetupError(
            f"{path} is not an ExecuTorch .pte file: it lacks the format's identifier. "
            "Write it from to_executorch().buffer; if Git LFS holds it, run git lfs pull."
        )
    with damage_refused(str(path)):
        vectors: list[Vector] = []
        if data[4:6] == BUNDLED_PTE:
            data, vectors = read_bpte(data)
        file, ptds = pte.open_file(data), list[bytes]()
        # A program does not name its `.ptd` files.
        if lacks_data(file):
            ptds = [each.read_bytes() for each in sorted(path.parent.glob("*.ptd"))]
            file = pte.open_file(data, ptds)
    return Finished(path.name, data, lambda: file, ptds, vectors=vectors, path=path)


def parsed_or_refused(data: bytes, path: Path) -> pte.File:
    with damage_refused(str(path)):
        return pte.open_file(data)


@contextmanager
def damage_refused(name: str) -> Iterator[None]:
    try:
        yield
    except DamagedProgram as error:
        raise DelegationSetupError(
            f"{name} is a truncated or damaged .pte file, or one from another ExecuTorch "
            f"({error}). Export it again."
        ) from error


def findings_of(
    program: Finished, target: Target, child: Child, root: Path, *, quantized_io: bool, runs: bool
) -> Findings:
    """All that the program shows without its model."""
    with damage_refused(program.name):
        file = Pte(program.file.program, len(program.pte), program.graphs, program.file.named_data)
        findings = read_pte(file, target, child, root, quantized_io=quantized_io)
        # It fails for these already, and its numbers would mean nothing.
        if not runs or findings.device_faults or not findings.uses_the_device:
            return findings
        try:
            cpu = SkippingCpu()
            run = run_alone(program, HostProgram(program, child, cpu), cpu)
        except NotRunnable as error:
            run = ProgramRun(runner="none", problem=f"it has {error}")
        return with_program_run(findings, run)


def read_alone(
    given: Any, target: Target, quantized_io: bool, options: Options, child: Child
) -> tuple[Findings, Finished | None]:
    """The findings of a program that comes without a model, and the program if it opens."""
    try:
        program = open_program(given)
    except StageFailure as failure:
        findings = _read_edge(manager_in(given), target, quantized_io)
        return replace(findings, error=failure.error), None
    runs = options.numerics != "off"
    found = findings_of(program, target, child, Path.cwd(), quantized_io=quantized_io, runs=runs)
    return found, program


def _read_edge(edge: Any, target: Target, quantized_io: bool) -> Findings:
    methods = {
        name: read_graph(each, target, Path.cwd()) for name, each in programs_of(edge).items()
    }
    return find_fallbacks(
        methods, quantized_io=quantized_io, has_delegates=target.traits.has_delegates
    )
