"""The scale and range with which a graph quantizes its inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..graphs.exported import called_op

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
