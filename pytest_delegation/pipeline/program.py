"""What a serialized program shows, whoever made it.

A check, a program manager and a file are all judged here, from the `.pte`, so they cannot disagree.
"""

import copy
import os
import tempfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from executorch.exir import EdgeProgramManager, ExecutorchProgramManager

from ..backends.target import HasCosts, Target
from ..costs.memory import delegates_of, memory_of_program
from ..errors import DamagedProgram, DelegationSetupError, StageFailure
from ..findings import DelegateMemory, Estimates, Findings
from ..graphs import pte
from ..graphs.flatc import flatc_found
from ..isolation.blame import call_out
from ..isolation.child import Child
from ..options import Options
from ..placement.dataflow import find_fallbacks
from ..placement.graph import read_graph
from ..placement.instructions import Origins, read_method
from ..placement.kernels import faults_on_real_kernels, missing_kernels
from ..runtime.host import load_runtime
from ..stage_errors import errors_blamed_on


class Pte(NamedTuple):
    program: Any
    size: int
    # By method, the graph that was serialized. A file has none.
    graphs: Mapping[str, Any]


def to_executorch(edge: Any) -> Any:
    """The `ExecutorchProgramManager`. This changes the edge program in place."""
    # A quantize op on the CPU needs its kernel. Arm's quantizer loads it, but may not have run.
    load_runtime()
    with flatc_found():
        return call_out(edge.to_executorch)


def ptds_of(manager: Any) -> tuple[bytes, ...]:
    """The files with the data that a program keeps outside its `.pte`."""
    with tempfile.TemporaryDirectory(prefix="delegation-") as folder:
        call_out(manager.write_tensor_data_to_file, folder)
        return tuple(file.read_bytes() for file in sorted(Path(folder).iterdir()))


def pte_of(manager: Any) -> Pte:
    graphs = {name: manager.exported_program(name) for name in manager.methods}
    return Pte(manager.executorch_program, len(manager.buffer), graphs)


def read_pte(
    file: Pte,
    target: Target,
    child: Child,
    root: Path,
    *,
    quantized_io: bool,
    estimates: Estimates | None = None,
) -> Findings:
    program = file.program
    plans, missing = pte.computing_plans(program), missing_kernels(program)
    methods = {
        plan.name: read_method(program, plan, target, Origins(file.graphs.get(plan.name), root))
        for plan in plans
    }
    findings = find_fallbacks(
        {name: method.flow for name, method in methods.items()},
        quantized_io=quantized_io,
        has_delegates=target.traits.has_delegates,
    )
    # No `allow` makes a program pass that is wholly on the CPU, and its kernels can be slow.
    if findings.uses_the_device:
        calls = [call for method in methods.values() for call in method.kernel_calls]
        faults = (*findings.device_faults, *faults_on_real_kernels(program, calls, missing, child))
        findings = replace(findings, device_faults=faults)
    needs, warnings = DelegateMemory(), list[str]()
    if isinstance(target, HasCosts):
        needs, warnings = target.delegate_memory(delegates_of(program), estimates)
    findings = replace(
        findings,
        kernels=pte.kernels(program),
        missing_kernels=missing,
        estimates=estimates,
        memory=memory_of_program(program, file.size, needs),
        warnings=tuple(warnings),
    )
    for plan in sorted(plans, key=lambda plan: plan.name != "forward")[:1]:
        inputs = pte.interface_of(program, plan, "input")
        outputs = pte.interface_of(program, plan, "output")
        findings = replace(findings, program_inputs=inputs, program_outputs=outputs)
    return findings


# The formats' identifiers, without their version digits.
_PTE, _BUNDLED_PTE = b"ET", b"BP"
_OWN_CONFIG = (
    "The program was serialized with the default config, since only that shows what the device "
    "runs. If it needs another, pass what your own to_executorch() returns."
)


def read_manager(given: Any, target: Target, quantized_io: bool) -> Findings:
    """The findings of a program that the user's own export script has lowered."""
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
                manager = to_executorch(edge)
        except StageFailure as failure:
            if failure.error.inconclusive:
                raise DelegationSetupError(failure.error.message) from failure
            error = replace(failure.error, message=f"{failure.error.message}\n{_OWN_CONFIG}")
            return replace(_read_edge(manager, target, quantized_io), error=error)
    return _read(pte_of(manager), target, quantized_io)


def _read(file: Pte, target: Target, quantized_io: bool) -> Findings:
    # The child starts only if there is a CPU op to try.
    with closing(Child(Options.timeout)) as child:
        return read_pte(file, target, child, Path.cwd(), quantized_io=quantized_io)


def _read_edge(edge: Any, target: Target, quantized_io: bool) -> Findings:
    programs = {name: edge.exported_program(name) for name in sorted(edge.methods)}
    methods = {name: read_graph(program, target, Path.cwd()) for name, program in programs.items()}
    return find_fallbacks(
        methods, quantized_io=quantized_io, has_delegates=target.traits.has_delegates
    )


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
        return _read(Pte(pte.open_file(data).program, len(data), graphs={}), target, quantized_io)
    except DamagedProgram as error:
        raise DelegationSetupError(
            f"{path} is a truncated or damaged .pte file, or one from another ExecuTorch "
            f"({error}). Export it again."
        ) from error


def manager_in(program: Any) -> Any:
    """The `EdgeProgramManager` or `ExecutorchProgramManager`, or None for anything else."""
    if isinstance(program, EdgeProgramManager | ExecutorchProgramManager):
        return program
    from executorch.export import ExportSession

    if not isinstance(program, ExportSession):
        return None
    try:
        return program.get_executorch_program_manager()
    except RuntimeError as error:
        raise DelegationSetupError(
            f"The ExportSession holds no finished program: {error}"
        ) from None
