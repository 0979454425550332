"""Run the methods of a quantized model with something else in the place of rounding activations."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Interpreter, Node

from ..graphs.run import Program, Run
from ..graphs.turns import Turns
from ..numerics.expected import measured_nodes
from ..numerics.quantization import Layer
from .unrounded import rounded_layers

# From a layer and its float values, the float values that the ops after it get.
Change = Callable[[Layer, Tensor], Tensor]


class Variant:
    """Its buffers last from call to call. Without a `change`, it runs the programs as they are."""

    def __init__(
        self,
        programs: Mapping[str, Program],
        buffers: Collection[str],
        change: Change | None = None,
    ) -> None:
        self._programs, self._buffers = programs, buffers
        self._interpreters = {n: _Changing(each, change) for n, each in programs.items() if change}
        self.reset()

    @property
    def state(self) -> set[str]:
        """The names of the buffers that it updates."""
        return set(self._turns.buffers)

    def reset(self) -> None:
        runs = {n: Run(each, self._interpreters.get(n)) for n, each in self._programs.items()}
        self._turns = Turns(runs, self._buffers)

    def __call__(self, method: str, leaves: Sequence[Any]) -> list[Any]:
        """The outputs, with the scores in the place of an argmax."""
        return self._turns.values_of(method, leaves, measured_nodes(self._programs[method]))


class _Changing(Interpreter):
    def __init__(self, program: Program, change: Change) -> None:
        super().__init__(program.module, graph=program.graph)
        self._layers, self._change = rounded_layers(program), change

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
