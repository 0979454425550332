"""A layer is a quantize node that depends on the input, with the ops that lead up to it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node, map_arg

from ..graphs.exported import called_op, downstream, is_dequantize, is_quantize, short_name
from .programs import Program
from .quantization import Quantization

# A quantizer puts no quantize op between these and the op before them.
_FUSED_ACTIVATIONS = ("relu", "relu6", "hardtanh", "clamp", "clamp_min", "clamp_max")


@dataclass(frozen=True, eq=False)
class Layer:
    node: Node
    quantization: Quantization

    @property
    def last_op(self) -> Node:
        return self.node.all_input_nodes[0]

    @property
    def main_op(self) -> Node:
        """The convolution of a convolution and a ReLU."""
        op = self.last_op
        while short_name(op) in (*_FUSED_ACTIVATIONS, "getitem") and len(op.all_input_nodes) == 1:
            before = op.all_input_nodes[0]
            if not called_op(before) or is_dequantize(before):
                break
            op = before
        return op

    @property
    def has_fused_activation(self) -> bool:
        return short_name(self.last_op) in _FUSED_ACTIVATIONS and self.main_op is not self.last_op

    @property
    def is_input(self) -> bool:
        return self.last_op.op == "placeholder"

    def apply_last_op(self, value: Tensor) -> Tensor:
        """For an op with one tensor argument."""
        op: Any = self.last_op
        args, kwargs = map_arg((op.args, op.kwargs), lambda _: value.clone())
        return op.target(*args, **kwargs)  # type: ignore[no-any-return]


def layers_of(program: Program) -> dict[Node, Layer]:
    """In the order of the graph, those on the inputs included."""
    varying = downstream(*program.inputs, *program.state)
    return {
        node: Layer(node, quantization)
        for node in program.graph.nodes
        if node in varying and is_quantize(node) and (quantization := Quantization.of(node))
    }


def quantize_behind(node: object) -> Node | None:
    """The quantize node whose value a dequantize node reads."""
    if isinstance(node, Node) and is_dequantize(node) and is_quantize(node.all_input_nodes[0]):
        return node.all_input_nodes[0]
    return None
