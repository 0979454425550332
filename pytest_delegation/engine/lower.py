"""The lower and serialize stages, and what their programs show."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from ..backends.protocol import Lowered, Target
from ..backends.runtime import load_runtime
from ..graphs.dataflow import find_fallbacks
from ..graphs.exported import updated_buffers
from ..graphs.flatc import flatc_found
from ..graphs.lowered import read_graph
from ..graphs.rejections import rejections_noted
from ..graphs.state import buffers_without_values
from ..isolation.blame import call_out
from ..isolation.child import Child
from ..records.recipe import Recipe, how_to_keep_values
from ..records.result import Findings
from . import shortcuts
from .layer_costs import layer_costs
from .resources import Resources

_NO_REASON = "the partitioner did not take it, and gave no reason"


def lower_program(
    program: ExportedProgram, recipe: Recipe, target: Target, spec: Any, child: Child
) -> Lowered:
    with rejections_noted(), flatc_found(), shortcuts.forward_compiled_on_use():
        return target.lower(program, spec, recipe, child)


def read_lowered(
    lowered: Lowered, updates: set[str], recipe: Recipe, target: Target, root: Path
) -> Findings:
    """`updates` are the buffers that the model writes to."""
    program = lowered.edge.exported_program()
    flow = read_graph(program, target, root)
    # A program that could not be given integer inputs still shows which op is in the way.
    quantized_io = recipe.quantized_io and lowered.error is None
    findings = find_fallbacks(
        {"forward": flow}, quantized_io=quantized_io, has_delegates=target.has_delegates
    )
    return replace(
        _with_reasons(findings),
        estimates=lowered.estimates,
        layers=layer_costs(lowered.costs, root),
        lost_buffer_updates=tuple(sorted(updates - updated_buffers(program))),
    )


def serialize(edge: Any) -> Any:
    """The `ExecutorchProgramManager`. This changes the edge program in place."""
    # A quantize op on the CPU needs its kernel. Arm's quantizer loads it, but may not have run.
    load_runtime()
    with flatc_found():
        return call_out(edge.to_executorch)


def read_serialized(
    lowered: Findings, manager: Any, recipe: Recipe, target: Target, resources: Resources
) -> Findings:
    """Serializing adds ops and drops others, so only the costs are kept of what lowering showed."""
    # It imports ExecuTorch, which a run that finds everything in the cache never needs.
    from .serialized import pte_of, read_pte

    findings = read_pte(
        pte_of(manager),
        target,
        resources.child,
        resources.root,
        quantized_io=recipe.quantized_io,
        estimates=lowered.estimates,
    )
    buffers = buffers_without_values(manager.exported_program())
    warnings = (
        f"The buffer {name} starts at zero, and the .pte does not say so. Have the firmware "
        f"zero the planned memory, or {how_to_keep_values([name])}."
        for name, value in buffers.items()
        if not value.any()
    )
    return replace(
        _with_reasons(findings),
        layers=lowered.layers,
        lost_buffer_updates=lowered.lost_buffer_updates,
        lost_initial_values=tuple(name for name, value in buffers.items() if value.any()),
        warnings=(*warnings, *findings.warnings),
    )


def _with_reasons(findings: Findings) -> Findings:
    cpu_ops = tuple(replace(op, reason=op.reason or _NO_REASON) for op in findings.cpu_ops)
    return replace(findings, cpu_ops=cpu_ops)
