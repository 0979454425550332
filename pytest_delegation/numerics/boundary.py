"""Where a lowered program takes or returns integers in place of the model's floats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..findings import Findings, ProgramTensor
from ..graphs.exported import is_dequantize
from ..graphs.run import Program
from ..runtime.calls import Call
from .quantization import Quantization

Tensors = tuple[ProgramTensor | None, ...]


@dataclass(frozen=True)
class Boundary:
    """For each input and output of the model, its conversion, if the caller has to make it."""

    takes: Sequence[Quantization | None]
    returns: Sequence[Quantization | None]

    @classmethod
    def of(cls, program: Program, inputs: Tensors, outputs: Tensors) -> "Boundary":
        takes = map(Quantization.of_input, program.inputs)
        returns = [Quantization.of(n) if is_dequantize(n) else None for n in program.outputs]
        # A program that writes to an input returns that input first.
        own_outputs = outputs[len(outputs) - len(returns) :]
        return cls(list(map(_left_out, takes, inputs)), list(map(_left_out, returns, own_outputs)))

    def quantized(self, inputs: Sequence[Any]) -> list[Any]:
        return [q.quantize(x) if q else x for x, q in zip(inputs, self.takes, strict=True)]

    def dequantized(self, call: Call) -> Call:
        outputs = zip(call.outputs[-len(self.returns) :], self.returns, strict=True)
        return replace(call, outputs=[q.dequantize(x) if q else x for x, q in outputs])


def boundaries_of(programs: Mapping[str, Program], findings: Findings) -> dict[str, Boundary]:
    """That of each method."""
    interfaces = {name: findings.interface_of(name) for name in programs}
    return {
        name: Boundary.of(programs[name], own.program_inputs, own.program_outputs)
        for name, own in interfaces.items()
    }


def _left_out(own: Quantization | None, tensor: ProgramTensor | None) -> Quantization | None:
    """The conversion that the program has left to its caller, or None if it takes floats."""
    if own is None or tensor is None or (dtype := getattr(torch, tensor.dtype)).is_floating_point:
        return None
    if tensor.scale is None or tensor.zero_point is None:
        return own
    if (tensor.scale, tensor.zero_point, dtype) == (own.scale, own.zero_point, own.dtype):
        return own
    # An export script can ask for other integers than the quantizer chose.
    limits = torch.iinfo(dtype)
    return Quantization(tensor.scale, tensor.zero_point, limits.min, limits.max, dtype)


def with_scales(tensors: Tensors, conversions: Sequence[Quantization | None]) -> Tensors:
    """Fill in the scales and zero points, which not every `.pte` states itself."""
    padded = [*[None] * (len(tensors) - len(conversions)), *conversions]
    return tuple(
        replace(tensor, scale=q.scale, zero_point=q.zero_point) if tensor and q else tensor
        for tensor, q in zip(tensors, padded, strict=False)
    )
