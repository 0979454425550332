"""Between tensors and the dense memory that a device reads and writes."""

from collections.abc import Sequence

import torch
from torch import Tensor


def dim_order_of(strides: Sequence[int]) -> tuple[int, ...]:
    """The order in which ExecuTorch lays out a tensor that was traced with these strides."""
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))


def to_memory(tensor: Tensor, dim_order: Sequence[int]) -> Tensor:
    """The elements in the order in which they lie in memory, as one flat tensor."""
    return tensor.permute(tuple(dim_order)).clone(memory_format=torch.contiguous_format).view(-1)


def from_memory(elements: Tensor, shape: Sequence[int], dim_order: Sequence[int]) -> Tensor:
    stored = elements.reshape([shape[dim] for dim in dim_order])
    return stored.permute([list(dim_order).index(dim) for dim in range(len(shape))])


def in_dim_order(tensor: Tensor, dim_order: Sequence[int]) -> Tensor:
    """A dense copy with the same values."""
    return from_memory(to_memory(tensor, dim_order), tensor.shape, dim_order)
