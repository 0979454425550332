"""Call a program that takes or returns integers as its model is called: with floats."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..core.findings import ProgramTensor
from .graphs.exported import is_dequantize
from .graphs.quantization import Quantization
from .graphs.runnable import RunnableGraph
from .layouts import is_float_tensor
from .runner import Runner, model_outputs

Tensors = Sequence[ProgramTensor | None]
Conversions = Sequence[Quantization | None]


@dataclass(frozen=True)
class Boundary:
    """How one method of a program quantizes the model's float inputs and outputs.

    The caller converts a value only where the program has integers in its place.
    """

    # The inputs as the program states them.
    inputs: Tensors
    # One for each input and each output of the model.
    takes: Conversions
    returns: Conversions = ()

    @classmethod
    def of_graph(cls, graph: RunnableGraph, inputs: Tensors, outputs: Tensors) -> Boundary:
        """For a program that was lowered from `graph`."""
        takes = map(Quantization.of_input, graph.inputs)
        returns = [Quantization.of(n) if is_dequantize(n) else None for n in graph.outputs]
        own_outputs = model_outputs(outputs, len(returns))
        return cls(
            inputs, [*map(_left_out, takes, inputs)], [*map(_left_out, returns, own_outputs)]
        )

    @classmethod
    def of_inputs(cls, inputs: Tensors) -> Boundary:
        """For inputs that state their own scales. It converts no outputs."""
        return cls(inputs, [*map(Quantization.of_tensor, inputs)])

    def to_program(self, leaves: Sequence[Any]) -> list[Any]:
        return [_converted(*each) for each in zip(leaves, self.inputs, self.takes, strict=True)]

    def to_model(self, outputs: Sequence[Any]) -> list[Any]:
        pairs = zip(model_outputs(outputs, len(self.returns)), self.returns, strict=True)
        return [q.dequantize(x) if q and not x.is_floating_point() else x for x, q in pairs]


def _converted(leaf: Any, spec: ProgramTensor | None, conversion: Quantization | None) -> Any:
    if spec is None or not is_float_tensor(leaf):
        return leaf
    if (dtype := getattr(torch, spec.dtype)).is_floating_point:
        return leaf.to(dtype)
    return conversion.quantize(leaf.float()) if conversion else leaf


def _left_out(own: Quantization | None, tensor: ProgramTensor | None) -> Quantization | None:
    """The conversion that the program has left to its caller, or None if it takes floats."""
    if own is None or tensor is None or getattr(torch, tensor.dtype).is_floating_point:
        return None
    # An export script can ask for other integers than the quantizer chose.
    stated = Quantization.of_tensor(tensor)
    is_other = stated and replace(stated, lowest=own.lowest, highest=own.highest) != own
    return stated if is_other else own


def with_scales(tensors: Tensors, conversions: Conversions) -> tuple[ProgramTensor | None, ...]:
    """Fill in the scales and zero points, which not every `.pte` states itself."""
    own = model_outputs(tensors, len(conversions))
    scaled = (
        replace(tensor, scale=q.scale, zero_point=q.zero_point) if tensor and q else tensor
        for tensor, q in zip(own, conversions, strict=False)
    )
    return (*tensors[: len(tensors) - len(own)], *scaled)


class FloatIO(Runner):
    """`runner` with the model's inputs and outputs. `boundaries` has one for each method."""

    def __init__(self, runner: Runner, boundaries: Mapping[str, Boundary]) -> None:
        self._runner, self._boundaries = runner, boundaries

    def reset(self) -> None:
        self._runner.reset()

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        boundary = self._boundaries[method]
        outputs = self._runner.run(method, boundary.to_program(inputs))
        self.trace = self._runner.trace
        return boundary.to_model(outputs)
