"""The steps of lowering that the backends share."""

from typing import Any

from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir.passes.quantize_io_pass import (
    QuantizeInputs,
    QuantizeOutputs,
    quantize_input,
    quantize_output,
)
from torch.export import ExportedProgram
from torch.export.graph_signature import TensorArgument

from ..errors import ToolError
from ..graphs.exported import is_dequantize, is_float, is_quantize, user_inputs, user_outputs
from ..isolation.blame import call_out


def to_edge(program: ExportedProgram, partitioners: list[Any], passes: Any) -> Any:
    return call_out(
        to_edge_transform_and_lower,
        program,
        transform_passes=passes,
        partitioner=partitioners,
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )


def strip_lowered(edge: Any) -> Any:
    """Make a lowered program take and return integers, if its conversions are on the CPU."""
    inputs, outputs = _float_boundary(edge.exported_program())
    return call_out(edge.transform, [QuantizeInputs(edge, inputs), QuantizeOutputs(edge, outputs)])


def strip_exported(program: ExportedProgram) -> None:
    """Do the same before lowering, for a backend that would delegate the conversions."""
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
