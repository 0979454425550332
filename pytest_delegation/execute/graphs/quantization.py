"""How a graph quantizes its values: scales, ranges, and the layers between quantize ops."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from ...core.findings import ProgramTensor
from .exported import called_op, downstream, is_dequantize, is_quantize, short_name
from .runnable import RunnableGraph

_PER_TENSOR = (
    "quantized_decomposed.quantize_per_tensor.default",
    "quantized_decomposed.dequantize_per_tensor.default",
)


@dataclass(frozen=True)
class Quantization:
    scale: float
    zero_point: int
    lowest: int
    highest: int
    dtype: torch.dtype

    @classmethod
    def of(cls, node: Any) -> Quantization | None:
        """The parameters of a quantize or dequantize node."""
        return cls(*node.args[1:6]) if called_op(node) in _PER_TENSOR else None

    @classmethod
    def of_input(cls, placeholder: Node) -> Quantization | None:
        if not isinstance(value := placeholder.meta.get("val"), Tensor):
            return None
        found = {cls.of(user) for user in placeholder.users if "_assert" not in called_op(user)}
        return found.pop() if len(found) == 1 and value.is_floating_point() else None

    @classmethod
    def of_tensor(cls, tensor: ProgramTensor | None) -> Quantization | None:
        """What a `.pte` records of an integer input or output."""
        if tensor is None or not tensor.scale or tensor.zero_point is None:
            return None
        limits = torch.iinfo(dtype := getattr(torch, tensor.dtype))
        return cls(tensor.scale, tensor.zero_point, limits.min, limits.max, dtype)

    @property
    def steps(self) -> int:
        return self.highest - self.lowest

    @property
    def float_range(self) -> tuple[float, float]:
        low, high = self.lowest - self.zero_point, self.highest - self.zero_point
        return low * self.scale, high * self.scale

    def quantize(self, tensor: Tensor) -> Tensor:
        return torch.ops.quantized_decomposed.quantize_per_tensor(  # type: ignore[no-any-return]
            tensor, self.scale, self.zero_point, self.lowest, self.highest, self.dtype
        )

    def rounded(self, tensor: Tensor) -> Tensor:
        return self.dequantize(self.quantize(tensor))

    def dequantize(self, tensor: Tensor) -> Tensor:
        return (tensor.float() - self.zero_point) * self.scale


@dataclass(frozen=True)
class Originals:
    """What converting has discarded. The defaults are for a model that came converted."""

    # The float values of the weights and other constants, by a key of their rounded values.
    constants: Mapping[object, Tensor] = field(default_factory=dict)
    # The least scales that the observers allow. These are ExecuTorch's own.
    floors: frozenset[float] = frozenset({2**-12, 2**-16})


# A quantizer puts no quantize op between these and the op before them.
_FUSED_ACTIVATIONS = ("relu", "relu6", "hardtanh", "clamp", "clamp_min", "clamp_max")


@dataclass(frozen=True, eq=False)
class Layer:
    """A quantize node that depends on the input, with the ops that lead up to it."""

    node: Node
    quantization: Quantization

    @property
    def last_op(self) -> Node:
        return self.node.all_input_nodes[0]

    @property
    def main_op(self) -> Node:
        """The op that does the work: for a convolution and a ReLU, the convolution."""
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
        """Apply the layer's last op, which must have one tensor argument, to another value."""
        op: Any = self.last_op
        args, kwargs = map_arg((op.args, op.kwargs), lambda _: value.clone())
        return op.target(*args, **kwargs)  # type: ignore[no-any-return]


def layers_of(graph: RunnableGraph) -> dict[Node, Layer]:
    """The layers in the order of the graph. The quantize ops of the inputs count too."""
    varying = downstream(*graph.inputs, *graph.state)
    return {
        node: Layer(node, quantization)
        for node in graph.fx.nodes
        if node in varying and is_quantize(node) and (quantization := Quantization.of(node))
    }


# Where the scale of one of these equals that of its operand, it does so by chance.
_HAVE_THEIR_OWN_SCALE = ("mul", "conv", "linear")


def sharing_a_scale(layers: Mapping[Node, Layer]) -> list[list[Layer]]:
    """Group the layers that pass one scale on, as a view or a `cat` does."""
    groups = {layer: [layer] for layer in layers.values()}
    for layer in layers.values():
        if short_name(layer.main_op).startswith(_HAVE_THEIR_OWN_SCALE):
            continue
        for source in map(quantize_behind, layer.main_op.all_input_nodes):
            earlier = layers.get(source) if source else None
            if earlier and earlier.quantization == layer.quantization:
                merged = list(dict.fromkeys([*groups[earlier], *groups[layer]]))
                groups |= dict.fromkeys(merged, merged)
    return [group for layer, group in groups.items() if group[0] is layer]


def quantize_behind(node: object) -> Node | None:
    """The quantize node whose value a dequantize node reads."""
    if isinstance(node, Node) and is_dequantize(node) and is_quantize(node.all_input_nodes[0]):
        return node.all_input_nodes[0]
    return None


@dataclass(frozen=True)
class Span:
    low: float
    high: float

    @classmethod
    def of(cls, values: Tensor) -> Span:
        finite = values[values.isfinite()]
        return cls(float(finite.min()), float(finite.max())) if finite.numel() else cls(0.0, 0.0)

    def __or__(self, other: Span) -> Span:
        return Span(min(self.low, other.low), max(self.high, other.high))

    def __str__(self) -> str:
        return f"{self.low + 0.0:.3g} to {self.high + 0.0:.3g}"

    @property
    def width(self) -> float:
        return self.high - self.low

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


def rounded_layers(graph: RunnableGraph) -> dict[Node, Layer]:
    """The layers that are only rounded. Where an op computes on the integers, they must stay."""
    return {
        node: layer
        for node, layer in layers_of(graph).items()
        if all(is_dequantize(u) and Quantization.of(u) == layer.quantization for u in node.users)
    }


def clipped_only(converted: ExportedProgram) -> RunnableGraph:
    """What stands in for the float model of a model that came converted.

    Training with quantization teaches a model to rely on its ranges, so the clipping stays.
    """
    program = RunnableGraph(converted)
    for node, layer in rounded_layers(program).items():
        for user in list(node.users):
            user.target, user.args, user.kwargs = torch.ops.aten.mul.Tensor, (node, 1.0), {}
        node.target, node.kwargs = torch.ops.aten.clamp.default, {}
        node.args = (layer.last_op, *layer.quantization.float_range)
    return program
