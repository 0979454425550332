"""Which ops are optimized kernels, which only move data, and which fall back."""

from dataclasses import replace

from ...graphs.memory_order import described_orders, is_same_memory
from ...graphs.placement import Role, Step
from ...records.result import CpuOp
from .layouts import is_image_kernel, why_misread

# Those that the backend's quantizer passes integers through, less the ones that compare or clamp.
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


def role_of(step: Step) -> Role:
    namespace, name = step.op.split(".")[:2]
    if namespace == "cortex_m":
        return _kernel(step)
    name = name.removesuffix("_copy").rstrip("_")
    if name in _REORDERINGS and len({tensor.dtype for tensor in step.tensors}) == 1:
        return Role("move")
    if namespace == "aten" and name in MOVES:
        return Role("move") if _can_move(name, step) else Role("op", _CANNOT_MOVE)
    return Role("op", _why_no_kernel(name, step))


def as_unquantized(op: CpuOp) -> CpuOp:
    return op if op.reason == _CANNOT_MOVE else replace(op, reason=_NEEDS_QUANTIZING)


def _kernel(step: Step) -> Role:
    if (problem := why_misread(step)) is None:
        return Role("kernel")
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
