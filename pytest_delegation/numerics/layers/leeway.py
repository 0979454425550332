"""How far a layer may lie from PyTorch's value when the one before it could not be looked at.

A layer that lowering fused away was rounded in another way, or not at all. Two more runs of the
model carry that doubt along, one step to either side, until a layer is found again.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from ...graphs.exported import called_op
from ..calls import Array
from ..layer import Layer, quantize_behind
from ..programs import Program, Run


class Leeway:
    """Call `step` for every node that the main run yields."""

    def __init__(self, program: Program) -> None:
        self._runs = [Run(program), Run(program)]
        self._calls: list[Iterator[Node]] = []
        # For a quantize node, what each run dequantizes in its place.
        self._loose: dict[Node, list[Tensor]] = {}
        self._doubtful: set[Node] = set()
        self._generator = torch.Generator().manual_seed(0)

    def start_call(self, leaves: Sequence[Any]) -> None:
        self._calls = [run.steps(leaves) for run in self._runs]

    def step(self, node: Node) -> None:
        if called_op(node).startswith("higher_order."):
            # The layers in a branch are out of reach, and so is their rounding.
            self._doubtful.add(node)
        if self._doubtful.intersection(node.all_input_nodes):
            self._doubtful.add(node)
        try:
            for call in self._calls:
                next(call)
        except (RuntimeError, IndexError):
            # A value that is off by a step may be invalid here, as an index for one.
            self._runs, self._calls = [], []
        if (source := quantize_behind(node)) in self._loose:
            for run, value in zip(self._runs, self._loose[source], strict=False):
                run.env[node] = torch.empty_like(run.env[node]).copy_(value)

    def steps_at(self, layer: Layer, computed: Tensor) -> Tensor | None:
        """Per element, or None if there is no telling. `computed` is the main run's float value."""
        values = [run.env[layer.last_op] for run in self._runs]
        if layer.node in self._doubtful or {value.shape for value in values} != {computed.shape}:
            return None
        one, other = (
            (value - computed).abs().masked_fill(value == computed, 0) for value in values
        )
        steps = torch.maximum(one, other) / layer.quantization.scale
        return steps if steps.isfinite().all() else None

    def found(self, layer: Layer, candidates: Sequence[Array]) -> None:
        """Carry on from the lowered program's value, or around all that might be it."""
        self._doubtful.discard(layer.node)
        ends = np.min(candidates, axis=0), np.max(candidates, axis=0)
        self._loose[layer.node] = [layer.quantization.dequantize(torch.tensor(x)) for x in ends]

    def not_found(self, layer: Layer, rounded: Tensor) -> None:
        """Carry on unrounded and unclipped. `rounded` marks the elements that rounding changes."""
        values = [run.env[layer.last_op].clone() for run in self._runs]
        if {value.shape for value in values} != {rounded.shape}:
            self._loose.pop(layer.node, None)
            return
        if rounded.any():
            signs = torch.randint(2, rounded.shape, generator=self._generator) * 2 - 1
            offset = signs * rounded * layer.quantization.scale
            values = [values[0] + offset, values[1] - offset]
        self._loose[layer.node] = values
