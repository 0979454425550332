"""Which ops are optimized kernels, which only move data, and which fall back."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...core.findings import Cause, CpuOp, ProgramTensor
from ..roles import (
    CHANNELS_LAST,
    Role,
    Step,
    all_lie_alike,
    described_orders,
    is_row_major,
    is_same_memory,
    lies_as,
)
from .shapes import why_unsupported

# The ops of the backend's `SharedQspecQuantizer`, less those that compute or write in place.
MOVES = (
    *("view", "squeeze", "unsqueeze", "permute", "transpose", "t", "expand", "repeat", "flip"),
    *("roll", "slice", "select", "split", "split_with_sizes", "unbind", "cat", "stack"),
    *("index", "index_select", "gather", "unfold", "as_strided", "pixel_shuffle"),
    *("pixel_unshuffle", "constant_pad_nd", "clone", "copy", "alias", "detach", "lift_fresh"),
)
# What `clone` and `to` become. They move data from any dim order to any other.
_REORDERINGS = ("_clone_dim_order", "_to_dim_order")

_NO_KERNEL = "the backend has no CMSIS-NN kernel for it, or none for these arguments"
_NOT_FUSED = "it is optimized only as a part of the kernel before it, such as a convolution"
_NEEDS_QUANTIZING = "CMSIS-NN computes in integers only, so it needs a quantized model"
_CANNOT_MOVE = (
    "it only moves data, but the runtime's kernel refuses or scrambles a tensor in this dim order. "
    "Give it x.clone(memory_format=torch.contiguous_format), and make the result channels-last "
    "again for a convolution."
)


def role_of(step: Step, has_mve: bool | None = None) -> Role:
    namespace, name = step.op.split(".")[:2]
    if namespace == "cortex_m":
        return _kernel(step, has_mve)
    name = name.removesuffix("_copy").rstrip("_")
    if name in _REORDERINGS and len({tensor.dtype for tensor in step.tensors}) == 1:
        return Role("move")
    if namespace == "aten" and name in MOVES:
        return (
            Role("move")
            if _can_move(name, step)
            else Role("op", _CANNOT_MOVE, cause=Cause.DIM_ORDER)
        )
    return Role("op", _why_no_kernel(name, step))


def as_unquantized(op: CpuOp) -> CpuOp:
    return op if op.cause == Cause.DIM_ORDER else replace(op, reason=_NEEDS_QUANTIZING)


def role_on_unknown_core(step: Step) -> Role:
    """A script may put CMSIS-NN's kernels in the place of the ops that an NPU leaves."""
    return replace(_kernel(step, None), kind="op") if step.op.startswith("cortex_m.") else Role()


def _kernel(step: Step, has_mve: bool | None) -> Role:
    if (problem := why_misread(step)) is None:
        problem = why_unsupported(step, has_mve)
        return Role("kernel", problem, fault="kernel" if problem else None)
    # The backend leaves most convolutions of such an input in float, so these count as those do.
    return Role("op" if is_image_kernel(step) else "kernel", problem, fault="layout")


def _can_move(name: str, step: Step) -> bool:
    if step.is_alias:
        return is_same_memory(step.tensors[0], step.tensors[-1])
    if name in ("constant_pad_nd", "clone", "copy"):
        return len({tensor.dim_order for tensor in step.tensors}) == 1
    # These kernels go by the stated dim order, even where dims of size 1 make it irrelevant.
    return all(list(tensor.dim_order) == sorted(tensor.dim_order) for tensor in step.tensors)


def _why_no_kernel(name: str, step: Step) -> str:
    if name in ("relu", "clamp", "hardtanh"):
        return _NOT_FUSED
    if name == "convolution" and len(step.tensors[0].shape) != 4:
        return "the backend has kernels for 2-D convolutions only"
    if name == "convolution" and step.tensors[-1].dim_order == tuple(range(4)):
        order = described_orders(step.tensors[:1])
        return f"its kernel needs a channels-last input, and it gets {order}"
    return _NO_KERNEL


# The dim orders in which each of CMSIS-NN's kernels computes the right thing. A kernel reads raw
# memory, and its Python reference op does not, so comparing numbers cannot show this. The C++ is
# not in ExecuTorch's wheel: these rules come from reading it. Those for padding and for
# broadcasting in `add` and `mul` come from what the backend's passes prepare for the kernels.

_ROW_KERNELS = ("quantized_linear", "quantized_batch_matmul", "transpose")


def is_image_kernel(step: Step) -> bool:
    return _name_of(step).endswith(("conv2d", "pool2d"))


def why_misread(step: Step) -> str | None:
    name, first, result = _name_of(step), step.tensors[0], step.tensors[-1]
    if is_image_kernel(step):
        return _unless_channels_last([first, result])
    if name in _ROW_KERNELS or name.endswith("_nhwc"):
        return _unless_row_major(step.tensors)
    if name == "softmax":
        return _of_softmax(step)
    if name == "pad":
        # The backend's pass puts the amounts in the order of the memory, for these two orders.
        is_image = all(lies_as(each, CHANNELS_LAST) for each in (first, result))
        return None if is_image else _unless_row_major([first, result])
    return _of_elementwise(name, step)


def _name_of(step: Step) -> str:
    return step.op.split(".")[1]


def _of_softmax(step: Step) -> str | None:
    first, result = step.tensors[0], step.tensors[-1]
    last = len(first.shape) - 1
    if step.arguments and step.arguments[1] not in (-1, last):
        return f"the kernel refuses any dim but the last, and this is dim {step.arguments[1]}"
    if first.shape[-1:] in ((), (1,)):
        return None
    innermost = [dim for dim in first.dim_order if first.shape[dim] != 1][-1]
    if innermost != last:
        return (
            "the kernel takes rows of raw memory for the last dim, which gives wrong numbers in "
            f"{described_orders([first])}"
        )
    return _unless_alike([first, result])


def _of_elementwise(name: str, step: Step) -> str | None:
    result = step.tensors[-1]
    # A single value has no order, and an activation's table is not broadcast.
    operands = [each for each in step.tensors if math.prod(each.shape) > 1]
    if all(each.shape == result.shape for each in operands) or name == "quantized_activation":
        return _unless_alike(step.tensors)
    if name in ("quantized_add", "quantized_mul"):
        # These kernels broadcast only one value for each channel, by repeating it along the memory.
        return _unless_channels_last([each for each in operands if each.shape == result.shape])
    return _unless_row_major(operands)


def _unless_alike(tensors: Sequence[ProgramTensor]) -> str | None:
    if all_lie_alike(tensors):
        return None
    return (
        "the kernel pairs up elements as they lie in memory, which gives wrong numbers for tensors "
        f"in {described_orders(tensors)}"
    )


def _unless_row_major(tensors: Sequence[ProgramTensor]) -> str | None:
    if not (odd := [each for each in tensors if not is_row_major(each)]):
        return None
    return (
        "the kernel reads memory as row-major, which gives wrong numbers for a tensor in "
        f"{described_orders(odd)}"
    )


def _unless_channels_last(tensors: Sequence[ProgramTensor]) -> str | None:
    if not (odd := [each for each in tensors if not lies_as(each, CHANNELS_LAST)]):
        return None
    return f"the kernel reads channels-last memory, and gets {described_orders(odd)}"
