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

from ..core.errors import ToolError
from ..core.wording import of_method
from ..execute.graphs.exported import (
    is_dequantize,
    is_float,
    is_quantize,
    programs_of,
    user_inputs,
    user_outputs,
)
from ..upstream.blame import call_out
from .target import Programs


def to_edge(programs: Programs, partitioners: list[Any], passes: Any) -> Any:
    return call_out(
        to_edge_transform_and_lower,
        dict(programs),
        transform_passes=passes,
        partitioner=partitioners,
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )


def strip_lowered(edge: Any) -> Any:
    """Make a lowered program take and return integers, if its conversions are on the CPU."""
    passes = {}
    for name, program in programs_of(edge).items():
        inputs, outputs = _float_boundary(program, name)
        alone, prefix = _OneMethod(edge, name), None if name == "forward" else name
        passes[name] = [
            QuantizeInputs(alone, inputs, prefix),
            QuantizeOutputs(alone, outputs, prefix),
        ]
    return call_out(edge.transform, passes)


class _OneMethod:
    """The passes change their manager's `forward`, whichever method they are given for."""

    def __init__(self, edge: Any, method: str) -> None:
        self._edge, self._method = edge, method

    def exported_program(self) -> Any:
        return self._edge.exported_program(self._method)

    @property
    def _config_methods(self) -> Any:
        return self._edge._config_methods

    @_config_methods.setter
    def _config_methods(self, methods: Any) -> None:
        self._edge._config_methods = methods


def strip_exported(programs: Programs) -> None:
    """Do the same before lowering, for a backend that would delegate the conversions."""
    for name, program in programs.items():
        _strip(program, *_float_boundary(program, name))


def _strip(program: ExportedProgram, inputs: list[int], outputs: list[int]) -> None:
    for index in inputs:
        call_out(quantize_input, program, index)
    for index in outputs:
        call_out(quantize_output, program, index)
        returned: Any = program.graph.output_node().args[0]
        program.graph_signature.output_specs[index].arg = TensorArgument(returned[index].name)
    program.graph_module.recompile()


def _float_boundary(program: ExportedProgram, method: str) -> tuple[list[int], list[int]]:
    returned: Any = program.graph.output_node().args[0]
    first_output = len(returned) - len(user_outputs(program))
    inputs = {n: node for n, node in enumerate(user_inputs(program)) if is_float(node)}
    outputs = {n: node for n, node in enumerate(returned) if n >= first_output and is_float(node)}
    name = None if method == "forward" else method
    for index, node in inputs.items():
        if len(node.users) != 1 or not all(map(is_quantize, node.users)):
            raise _stays_float(
                of_method(f"input {index}", name), "it does not go to a single quantize op"
            )
    for index, node in outputs.items():
        if not is_dequantize(node):
            raise _stays_float(
                of_method(f"output {index - first_output}", name), "a float op computes it"
            )
    return list(inputs), list(outputs)


def _stays_float(place: str, why: str) -> ToolError:
    return ToolError(f"quantized_io=True, but {place} stays float: {why}.", transient=False)
