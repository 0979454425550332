"""The lower and serialize stages, and what their programs show."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from ..backends.protocol import Lowered, Target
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
        findings,
        cpu_ops=tuple(replace(op, reason=op.reason or _NO_REASON) for op in findings.cpu_ops),
        estimates=lowered.estimates,
        layers=layer_costs(lowered.costs, root),
        lost_buffer_updates=tuple(sorted(updates - updated_buffers(program))),
    )


def serialize(edge: Any) -> Any:
    """The `ExecutorchProgramManager`. This changes the edge program in place."""
    _register_quantized_kernels()
    with flatc_found():
        return call_out(edge.to_executorch)


def read_serialized(findings: Findings, manager: Any, target: Target) -> Findings:
    # It imports ExecuTorch, which a run that finds everything in the cache never needs.
    from .serialized import with_serialized

    buffers = buffers_without_values(manager.exported_program())
    warnings = (
        f"The buffer {name} starts at zero, and the .pte does not say so. Have the firmware "
        f"zero the planned memory, or {how_to_keep_values([name])}."
        for name, value in buffers.items()
        if not value.any()
    )
    findings = replace(
        findings,
        lost_initial_values=tuple(name for name, value in buffers.items() if value.any()),
        warnings=(*findings.warnings, *warnings),
    )
    return with_serialized(findings, manager.executorch_program, len(manager.buffer), target)


def _register_quantized_kernels() -> None:
    """A quantize op on the CPU needs them. Arm's quantizer loads them, but it may not have run."""
    # The kernels' library links against the runtime's, which must be loaded first.
    import executorch.extension.pybindings.portable_lib
    import executorch.kernels.quantized  # noqa: F401
