"""Run a quantized model with some or all of its rounding left out."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Interpreter, Node

from ...build.quantize import constant_key
from ...build.reference import measured_nodes
from ...execute.graphs.exported import downstream, is_dequantize
from ...execute.graphs.quantization import Layer, Originals, rounded_layers
from ...execute.graphs.runnable import Execution, RunnableGraph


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


class Unrounded:
    """Runs the quantized model on one sample, with only some of its tensors rounded."""

    def __init__(
        self, graph: RunnableGraph, leaves: Sequence[Any], output: int, originals: Originals
    ) -> None:
        self.graph, self.originals = graph, originals
        self.layers = rounded_layers(graph)
        self.output_node = measured_nodes(graph)[output]
        self._leaves = leaves
        self._fixed = constant_values(graph, leaves)
        self.constants = {
            node: Constant(node, next(iter(node.users)), exact, rounded)
            for node, rounded in self._fixed.items()
            # A key hashes all the weights, which is of no use without originals.
            if originals.constants
            and (exact := originals.constants.get(constant_key(rounded))) is not None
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
        run = Execution(self.graph, _Skipping(self.graph, self._fixed | exact, skipped))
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


def constant_values(graph: RunnableGraph, leaves: Sequence[Any]) -> dict[Node, Tensor]:
    """The float tensors that were stored as integers, as the ops on the input get them."""
    varying = downstream(*graph.inputs, *graph.state)
    dequantized = downstream(*(n for n in graph.fx.nodes if is_dequantize(n) and n not in varying))
    fixed = dequantized - varying
    nodes = [n for n in graph.fx.nodes if n in fixed and not varying.isdisjoint(n.users)]
    values = zip(nodes, graph.values_of(leaves, nodes), strict=True)
    return {n: v for n, v in values if isinstance(v, Tensor) and v.is_floating_point()}


class _Skipping(Interpreter):
    def __init__(self, graph: RunnableGraph, fixed: dict[Node, Tensor], skipped: set[Node]) -> None:
        super().__init__(graph.module, graph=graph.fx)
        self._fixed, self._skipped = fixed, skipped

    def run_node(self, node: Node) -> Any:
        # Each reader gets a dense tensor of its own, as from a dequantize op, and may write to it.
        if node in self._fixed:
            return self._fixed[node].clone()
        sources = node.all_input_nodes
        if node in self._skipped or (sources and sources[0] in self._skipped):
            return self.env[sources[0]] * 1
        return super().run_node(node)


# From a layer and its float values, the float values that the ops after it get.
ActivationChange = Callable[[Layer, Tensor], Tensor]


class Unquantizing(Interpreter):
    """Runs a quantized graph with `change` in the place of rounding each activation."""

    def __init__(self, graph: RunnableGraph, change: ActivationChange) -> None:
        super().__init__(graph.module, graph=graph.fx)
        self._layers, self._change = rounded_layers(graph), change

    def run_node(self, node: Node) -> Any:
        if layer := self._layers.get(node):
            value: Any = self.env[layer.last_op]
            # A quantize op clips an infinity, such as that of `log(0)`.
            low, high = layer.quantization.float_range
            return self._change(layer, value.nan_to_num(0.0, high, low))
        sources = node.all_input_nodes
        if sources and sources[0] in self._layers:
            # Each reader gets a dense tensor of its own, as from a dequantize op.
            return self.env[sources[0]] * 1
        return super().run_node(node)
