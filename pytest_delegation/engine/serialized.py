"""The findings that only a serialized program shows, whoever made it."""

from dataclasses import replace
from typing import Any

from ..backends.protocol import Target
from ..graphs import pte, pte_interface, pte_memory
from ..records.result import DelegateMemory, Findings, Memory


def with_serialized(findings: Findings, program: Any, size: int, target: Target) -> Findings:
    """`program` is the content of a `.pte` of `size` bytes."""
    needs, warnings = target.delegate_memory(pte_memory.delegates(program), findings.estimates)
    findings = replace(
        findings,
        kernels=pte.kernels(program),
        memory=_memory(program, size, needs),
        warnings=(*findings.warnings, *warnings),
    )
    plans = sorted(pte.computing_plans(program), key=lambda plan: plan.name != "forward")
    for plan in plans[:1]:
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
