"""Make a program take and return integers, with upstream's passes."""

from typing import Any

from executorch.exir.passes.quantize_io_pass import (
    QuantizeInputs,
    QuantizeOutputs,
    quantize_input,
    quantize_output,
)
from torch.export import ExportedProgram
from torch.export.graph_signature import TensorArgument

from .exported import user_inputs, user_outputs


def strip_lowered(edge: Any) -> Any:
    """For a backend that leaves the boundary conversions outside its delegates."""
    inputs, outputs = _float_boundary(edge.exported_program())
    return edge.transform([QuantizeInputs(edge, inputs), QuantizeOutputs(edge, outputs)])


def strip_exported(program: ExportedProgram) -> None:
    """For a backend that would take the boundary conversions into its delegates."""
    inputs, outputs = _float_boundary(program)
    for index in inputs:
        quantize_input(program, index)
    for index in outputs:
        quantize_output(program, index)
        returned: Any = program.graph.output_node().args[0]
        program.graph_signature.output_specs[index].arg = TensorArgument(returned[index].name)
    program.graph_module.recompile()


def _float_boundary(program: ExportedProgram) -> tuple[list[int], list[int]]:
    returned: Any = program.graph.output_node().args[0]
    first_output = len(returned) - len(user_outputs(program))
    return (
        [index for index, node in enumerate(user_inputs(program)) if _is_float(node)],
        [index for index, node in enumerate(returned) if index >= first_output and _is_float(node)],
    )


def _is_float(node: Any) -> bool:
    dtype = getattr(getattr(node, "meta", {}).get("val"), "dtype", None)
    return bool(dtype and dtype.is_floating_point)
