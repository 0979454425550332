"""The dim orders in which each of CMSIS-NN's kernels computes the right thing.

A kernel reads raw memory, and its Python reference op does not, so comparing numbers cannot show
this. The C++ is not in ExecuTorch's wheel: these rules come from reading it. Those for padding and
for broadcasting in `add` and `mul` come from what the backend's passes prepare for the kernels.
"""

import math
from collections.abc import Sequence

from ...graphs.memory_order import (
    CHANNELS_LAST,
    all_lie_alike,
    described_orders,
    is_row_major,
    lies_as,
)
from ...graphs.placement import Step
from ...records.result import ProgramTensor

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
        # They broadcast only one value for each channel, by repeating it along the memory.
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
