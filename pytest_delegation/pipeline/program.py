"""What a serialized program shows, whoever made it.

A check, a program manager and a file are all judged here, from the `.pte`, so they cannot disagree.
"""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.passes import MemoryPlanningPass

from ..backends.target import HasCosts, Target
from ..costs.memory import delegates_of, memory_of_program
from ..errors import DelegationSetupError
from ..findings import DelegateMemory, Estimates, Findings
from ..graphs import pte
from ..graphs.exported import programs_of
from ..graphs.flatc import flatc_found
from ..isolation.blame import call_out
from ..isolation.child import Child
from ..placement.dataflow import find_fallbacks
from ..placement.instructions import Origins, read_method
from ..placement.kernels import faults_on_real_kernels, missing_kernels
from ..runtime.host import load_runtime


class Pte(NamedTuple):
    program: Any
    size: int
    # By method, the graph that was serialized. A file has none.
    graphs: Mapping[str, Any]
    # By key, the data that it keeps in `.ptd` files.
    named_data: Mapping[str, bytes]


def to_executorch(edge: Any, *, shares_buffers: bool = False) -> Any:
    """The `ExecutorchProgramManager`. This changes the edge program in place."""
    # A quantize op on the CPU needs its kernel. Arm's quantizer loads it, but may not have run.
    load_runtime()
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True),
        emit_mutable_buffer_names=True,
    )
    with flatc_found():
        return call_out(edge.to_executorch, config if shares_buffers else None)


def ptds_of(manager: Any) -> tuple[bytes, ...]:
    """The files with the data that a program keeps outside its `.pte`."""
    with tempfile.TemporaryDirectory(prefix="delegation-") as folder:
        call_out(manager.write_tensor_data_to_file, folder)
        return tuple(file.read_bytes() for file in sorted(Path(folder).iterdir()))


def pte_of(manager: Any, ptds: Sequence[bytes]) -> Pte:
    graphs = programs_of(manager)
    return Pte(manager.executorch_program, len(manager.buffer), graphs, pte.named_data_in(ptds))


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
        plan.name: read_method(
            program, plan, target, Origins(file.graphs.get(plan.name), root), file.named_data
        )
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
    for plan in plans:
        inputs = pte.interface_of(program, plan, "input")
        outputs = pte.interface_of(program, plan, "output")
        findings = findings.with_interface(plan.name, inputs, outputs)
    return findings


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
