"""Find the buffers whose initial value a serialized program needs, and does not hold."""

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from .exported import called_op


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
