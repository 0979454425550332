"""Run a quantized model with some or all of its rounding left out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Interpreter, Node

from ..graphs.exported import downstream, is_dequantize
from ..graphs.run import Program, Run
from ..numerics.expected import measured_nodes
from ..numerics.quantization import Layer, Originals, Quantization, layers_of
from .constants import key_of


@dataclass(frozen=True, eq=False)
class Constant:
    """Weights, a bias or another constant, with the values that it had before it was rounded."""

    node: Node
    # The op that reads it.
    main_op: Node
    exact: Tensor
    rounded: Tensor


# What rounding can be left out of.
Source = Layer | Constant


def rounded_layers(program: Program) -> dict[Node, Layer]:
    """The layers that are only rounded. Where an op computes on the integers, they must stay."""
    return {
        node: layer
        for node, layer in layers_of(program).items()
        if all(is_dequantize(u) and Quantization.of(u) == layer.quantization for u in node.users)
    }


def clipped_only(converted: ExportedProgram) -> Program:
    """What stands in for the float model of a model that came converted.

    Training with quantization teaches a model to rely on its ranges, so the clipping stays.
    """
    program = Program(converted)
    for node, layer in rounded_layers(program).items():
        for user in list(node.users):
            user.target, user.args, user.kwargs = torch.ops.aten.mul.Tensor, (node, 1.0), {}
        node.target, node.kwargs = torch.ops.aten.clamp.default, {}
        node.args = (layer.last_op, *layer.quantization.float_range)
    return program


class Unrounded:
    """Runs the quantized model on one sample, with only some of its tensors rounded."""

    def __init__(
        self, program: Program, leaves: Sequence[Any], output: int, originals: Originals
    ) -> None:
        self.program, self.originals = program, originals
        self.layers = rounded_layers(program)
        self.output_node = measured_nodes(program)[output]
        self._leaves = leaves
        self._fixed = constant_values(program, leaves)
        self.constants = {
            node: Constant(node, next(iter(node.users)), exact, rounded)
            for node, rounded in self._fixed.items()
            # A key hashes all the weights, which is of no use without originals.
            if originals.constants
            and (exact := originals.constants.get(key_of(rounded))) is not None
        }
        # With nothing rounded: the float value at each conversion, and the output.
        self.values: dict[Node, Tensor] = {}
        self._finite: set[Node] = set()
        self.output = self._run((), self.values)
        self._finite = {node for node in self.layers if self.values[node].isfinite().all()}

    def output_with(self, rounded: Collection[Source]) -> Tensor:
        return self._run({source.node for source in rounded}, None)

    def _run(self, rounded: Collection[Node], values: dict[Node, Tensor] | None) -> Tensor:
        exact = {node: each.exact for node, each in self.constants.items() if node not in rounded}
        skipped = self.layers.keys() - rounded
        run = Run(self.program, _Skipping(self.program, self._fixed | exact, skipped))
        for node in run.steps(self._leaves):
            if node in skipped and node in self._finite:
                # Rounding can lead to `log(0)`, which the real model clips like any other value.
                low, high = self.layers[node].quantization.float_range
                run.env[node].nan_to_num_(0.0, high, low)
            if values is not None and (node in self.layers or is_dequantize(node)):
                values[node] = run.env[node].clone()
            if node is self.output_node:
                output: Tensor = run.env[node].clone()
        return output


def constant_values(program: Program, leaves: Sequence[Any]) -> dict[Node, Tensor]:
    """The float tensors that were stored as integers, as the ops on the input get them."""
    varying = downstream(*program.inputs, *program.state)
    dequantized = downstream(
        *(n for n in program.graph.nodes if is_dequantize(n) and n not in varying)
    )
    fixed = dequantized - varying
    nodes = [n for n in program.graph.nodes if n in fixed and not varying.isdisjoint(n.users)]
    values = zip(nodes, program.values_of(leaves, nodes), strict=True)
    return {n: v for n, v in values if isinstance(v, Tensor) and v.is_floating_point()}


class _Skipping(Interpreter):
    def __init__(self, program: Program, fixed: dict[Node, Tensor], skipped: set[Node]) -> None:
        super().__init__(program.module, graph=program.graph)
        self._fixed, self._skipped = fixed, skipped

    def run_node(self, node: Node) -> Any:
        # Each reader gets a dense tensor of its own, as from a dequantize op, and may write to it.
        if node in self._fixed:
            return self._fixed[node].clone()
        sources = node.all_input_nodes
        if node in self._skipped or (sources and sources[0] in self._skipped):
            return self.env[sources[0]] * 1
        return super().run_node(node)
