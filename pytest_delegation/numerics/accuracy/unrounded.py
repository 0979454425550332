"""Run the quantized model with only some of its activations rounded."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...graphs.exported import is_dequantize
from ..layer import Layer, layers_of, quantize_behind
from ..outputs import measured_nodes
from ..programs import Program, Run
from ..sqnr import sqnr


class Unrounded:
    """One sample. The constants stay rounded throughout."""

    def __init__(self, program: Program, leaves: Sequence[Any], output: int) -> None:
        self.layers = layers_of(program)
        self._program = program
        self._leaves = leaves
        self._output = measured_nodes(program)[output]
        # With no activation rounded: the output, and the float value at each conversion.
        self.output, self.values = self._run(())
        self.own_sqnr = {
            layer: sqnr(self.values[node], layer.quantization.rounded(self.values[node]))
            for node, layer in self.layers.items()
        }

    def output_with(self, rounded: Collection[Layer]) -> Tensor:
        return self._run({layer.node for layer in rounded})[0]

    def _run(self, rounded: Collection[Node]) -> tuple[Tensor, dict[Node, Tensor]]:
        run = Run(self._program)
        values: dict[Node, Tensor] = {}
        for node in run.steps(self._leaves):
            source = quantize_behind(node)
            if node in self.layers:
                values[node] = run.env[self.layers[node].last_op].clone()
            elif source in self.layers and source not in rounded:
                run.env[node] = torch.empty_like(run.env[node]).copy_(values[source])
                values[node] = values[source]
            elif is_dequantize(node):
                values[node] = run.env[node]
            if node is self._output:
                output = run.env[node].clone()
        return output, values
