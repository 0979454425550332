"""What becomes of the buffers that a program updates."""

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from .exported import called_op, is_dequantize, is_quantize


def buffers_without_values(emitted: ExportedProgram) -> dict[str, Tensor]:
    """By name, with the values that the model gives them. The emitter reads the same flag."""
    signature = emitted.graph_signature
    values = {**emitted.state_dict, **emitted.constants}
    return {
        name: values[name]
        for node in emitted.graph.find_nodes(op="placeholder")
        if (name := signature.inputs_to_buffers.get(node.name, ""))
        in signature.buffers_to_mutate.values()
        and not node.meta.get("et_init_buffer")
        and not all(_overwrites(user, node) for user in node.users)
    }


def _overwrites(user: Node, buffer: Node) -> bool:
    return called_op(user).startswith("aten.copy") and user.args[1] is not buffer


def state_conversions(program: ExportedProgram) -> dict[Node, str]:
    """The ops that quantize such a buffer or dequantize its next value, with its name."""
    signature = program.graph_signature
    found: dict[Node, str] = {}
    for node in program.graph.nodes:
        name = signature.inputs_to_buffers.get(node.name, "")
        if name in signature.buffers_to_mutate.values():
            found |= dict.fromkeys(filter(is_quantize, node.users), name)
            # Serializing adds a copy of the next value into the buffer.
            for copy in (user for user in node.users if _overwrites(user, node)):
                found |= dict.fromkeys(filter(is_dequantize, copy.all_input_nodes), name)
        if name := signature.buffers_to_mutate.get(node.name, ""):
            found |= dict.fromkeys(filter(is_dequantize, [node, *node.all_input_nodes]), name)
    return found
