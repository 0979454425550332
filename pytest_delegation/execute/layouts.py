"""Copies of a tensor with the same values, in other strides or as a device's dense memory."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..core.findings import ProgramTensor


def apply_layout(name: str, tensor: Tensor) -> Tensor:
    """Return a copy in the layout, or a contiguous copy if the layout does not fit its rank."""
    build, lowest_rank = _LAYOUTS[name]
    return build(tensor) if tensor.ndim >= lowest_rank else _contiguous(tensor)


def exact_copy(tensor: Tensor) -> Tensor:
    """Copy with the strides and storage offset, which `.clone()` drops for slices."""
    if not tensor.numel():
        return tensor.detach().clone()
    shape, strides, offset = tensor.shape, tensor.stride(), int(tensor.storage_offset())
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    # What lies before the offset stays untouched, so a row of a large dataset is cheap to copy.
    storage = tensor.new_empty(offset + span)
    storage[offset:] = tensor.detach().as_strided((span,), (1,))
    return storage.as_strided(shape, strides, offset)


def canonical_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _storage(like: Tensor, shape: Sequence[int]) -> Tensor:
    # NaN in the gaps makes any code that ignores the strides show itself.
    return like.new_full(shape, math.nan if like.is_floating_point() else 0)


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor)


def _permute(tensor: Tensor) -> Tensor:
    return _contiguous(tensor.movedim(1, -1)).movedim(-1, 1)


def _repacked(tensor: Tensor) -> Tensor:
    return _permute(tensor).contiguous()


def _channels_last(tensor: Tensor) -> Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return _contiguous(tensor).to(memory_format=formats.get(tensor.ndim, torch.preserve_format))


def _transpose(tensor: Tensor) -> Tensor:
    return _contiguous(tensor.mT).mT


def _batch_slice(tensor: Tensor) -> Tensor:
    batch, *rest = tensor.shape
    return _storage(tensor, (batch + 2, *rest))[1:-1].copy_(tensor)


def _crop_slice(tensor: Tensor) -> Tensor:
    *rest, height, width = tensor.shape
    return _storage(tensor, (*rest, height + 2, width + 2))[..., 1:-1, 1:-1].copy_(tensor)


def _step_slice(tensor: Tensor) -> Tensor:
    *rest, width = tensor.shape
    return _storage(tensor, (*rest, 2 * width))[..., ::2].copy_(tensor)


_LAYOUTS: dict[str, tuple[Callable[[Tensor], Tensor], int]] = {
    "given": (exact_copy, 0),
    "contiguous": (_contiguous, 0),
    "permute": (_permute, 3),
    "repacked": (_repacked, 3),
    "channels_last": (_channels_last, 4),
    "transpose": (_transpose, 2),
    "batch_slice": (_batch_slice, 1),
    "crop_slice": (_crop_slice, 2),
    "step_slice": (_step_slice, 1),
}


# These convert between tensors and the dense memory that a device reads and writes.


def dim_order_of(strides: Sequence[int]) -> tuple[int, ...]:
    """The order in which ExecuTorch lays out a tensor that was traced with these strides."""
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))


def to_memory(tensor: Tensor, dim_order: Sequence[int]) -> Tensor:
    """The elements in the order in which they lie in memory, as one flat tensor."""
    return tensor.permute(tuple(dim_order)).clone(memory_format=torch.contiguous_format).view(-1)


def from_memory(elements: Tensor, shape: Sequence[int], dim_order: Sequence[int]) -> Tensor:
    stored = elements.reshape([shape[dim] for dim in dim_order])
    return stored.permute([list(dim_order).index(dim) for dim in range(len(shape))])


def to_bytes(tensor: Tensor, dim_order: Sequence[int]) -> bytes:
    return to_memory(tensor.detach(), dim_order).view(torch.uint8).numpy().tobytes()


def from_bytes(data: bytes, spec: ProgramTensor) -> Tensor:
    dtype = getattr(torch, spec.dtype)
    elements = (
        torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    )
    return from_memory(elements, spec.shape, spec.dim_order)


def size_in_bytes(spec: ProgramTensor) -> int:
    return int(math.prod(spec.shape) * getattr(torch, spec.dtype).itemsize)


def in_dim_order(tensor: Tensor, dim_order: Sequence[int]) -> Tensor:
    """A dense copy with the same values."""
    return from_memory(to_memory(tensor, dim_order), tensor.shape, dim_order)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
