"""What a serialized program shows, whoever made it.

A check, a program manager and a file are all judged here, from the `.pte`, so they cannot disagree.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..backends.cpu_kernels import faults_on_real_kernels, missing_kernels
from ..backends.protocol import Target
from ..graphs import pte, pte_interface, pte_memory
from ..graphs.dataflow import find_fallbacks
from ..graphs.origins import Origins
from ..graphs.pte_flow import read_method
from ..isolation.child import Child
from ..records.faults import uses_the_device
from ..records.result import DelegateMemory, Estimates, Findings, Memory


class Pte(NamedTuple):
    program: Any
    size: int
    # By method, the graph that was serialized. A file has none.
    graphs: Mapping[str, Any]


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
        has_delegates=target.has_delegates,
    )
    # No `allow` makes a program pass that is wholly on the CPU, and its kernels can be slow.
    if uses_the_device(findings):
        calls = [call for method in methods.values() for call in method.kernel_calls]
        faults = (*findings.device_faults, *faults_on_real_kernels(program, calls, missing, child))
        findings = replace(findings, device_faults=faults)
    needs, warnings = target.delegate_memory(pte_memory.delegates(program), estimates)
    findings = replace(
        findings,
        kernels=pte.kernels(program),
        missing_kernels=missing,
        estimates=estimates,
        memory=_memory(program, file.size, needs),
        warnings=tuple(warnings),
    )
    for plan in sorted(plans, key=lambda plan: plan.name != "forward")[:1]:
        inputs, outputs = (pte_interface.tensors(program, plan, s) for s in ("input", "output"))
        findings = replace(findings, program_inputs=inputs, program_outputs=outputs)
    return findings


def _memory(program: Any, size: int, needs: DelegateMemory) -> Memory:
    planned, unplanned = pte_memory.planned_bytes(program), pte_memory.unplanned_io_bytes(program)
    ram = None
    if needs.cache_bytes is not None and needs.sram_weight_bytes is not None:
        working = needs.scratch_bytes + needs.cache_bytes + needs.state_bytes
        ram = planned + unplanned + working + needs.sram_weight_bytes
    return Memory(
        **vars(needs),
        ram_bytes=ram,
        pte_bytes=size,
        planned_bytes=planned,
        float_io_bytes=pte_memory.float_io_bytes(program),
        unplanned_io_bytes=unplanned,
    )
