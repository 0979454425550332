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

from ..graphs.exported import is_dequantize, is_float, is_quantize, user_inputs, user_outputs
from ..isolation.blame import call_out
from ..records.errors import ToolError


def strip_lowered(edge: Any) -> Any:
    """For a backend that leaves the boundary conversions outside its delegates."""
    inputs, outputs = _float_boundary(edge.exported_program())
    return call_out(edge.transform, [QuantizeInputs(edge, inputs), QuantizeOutputs(edge, outputs)])


def strip_exported(program: ExportedProgram) -> None:
    """For a backend that would take the boundary conversions into its delegates."""
    inputs, outputs = _float_boundary(program)
    for index in inputs:
        call_out(quantize_input, program, index)
    for index in outputs:
        call_out(quantize_output, program, index)
        returned: Any = program.graph.output_node().args[0]
        program.graph_signature.output_specs[index].arg = TensorArgument(returned[index].name)
    program.graph_module.recompile()


def _float_boundary(program: ExportedProgram) -> tuple[list[int], list[int]]:
    returned: Any = program.graph.output_node().args[0]
    first_output = len(returned) - len(user_outputs(program))
    inputs = {n: node for n, node in enumerate(user_inputs(program)) if is_float(node)}
    outputs = {n: node for n, node in enumerate(returned) if n >= first_output and is_float(node)}
    for index, node in inputs.items():
        if len(node.users) != 1 or not all(map(is_quantize, node.users)):
            raise _stays_float(f"input {index}", "it does not go to a single quantize op")
    for index, node in outputs.items():
        if not is_dequantize(node):
            raise _stays_float(f"output {index - first_output}", "a float op computes it")
    return list(inputs), list(outputs)


def _stays_float(place: str, why: str) -> ToolError:
    return ToolError(f"quantized_io=True, but {place} stays float: {why}.", transient=False)
