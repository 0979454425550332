"""Which ops are optimized kernels, which only move data, and which fall back.

Kernels read raw memory, and the reference ops do not. So dim orders are checked here.
"""

from dataclasses import replace

from ...graphs.placement import Role, Step
from ...records.result import CpuOp, ProgramTensor

# Those that the backend's quantizer passes integers through, less the ones that compare or clamp.
MOVES = (
    *("view", "squeeze", "unsqueeze", "permute", "transpose", "t", "expand", "repeat", "flip"),
    *("roll", "slice", "select", "split", "split_with_sizes", "unbind", "cat", "stack"),
    *("index", "index_select", "gather", "unfold", "as_strided", "pixel_shuffle"),
    *("pixel_unshuffle", "constant_pad_nd", "clone", "copy", "alias", "detach", "lift_fresh"),
)
# What `clone` and `to` become. They move data from any dim order to any other.
_REORDERINGS = ("_clone_dim_order", "_to_dim_order")
_CHANNELS_LAST = (0, 2, 3, 1)
_IMAGE_KERNELS = ("conv2d", "pool2d")
_ROW_KERNELS = ("quantized_linear", "quantized_batch_matmul", "transpose")

_NO_KERNEL = "the backend has no CMSIS-NN kernel for it, or none for these arguments"
_NOT_FUSED = "it is optimized only as a part of the kernel before it, such as a convolution"
_NEEDS_QUANTIZING = "CMSIS-NN computes in integers only, so it needs a quantized model"
_COPY_FIRST = "Give it x.clone(memory_format=torch.contiguous_format)"
_CANNOT_MOVE = (
    "it only moves data, but the runtime's kernel refuses or scrambles a tensor in this dim order. "
    f"{_COPY_FIRST}, and make the result channels-last again for a convolution."
)
_UNSEEN_ORDER = (
    "its input is in another dim order than its result. A kernel that reads raw memory gets that "
    f"wrong, and the reference ops cannot show it. {_COPY_FIRST}, or test it on the board."
)


def role_of(step: Step) -> Role:
    namespace, name = step.op.split(".")[:2]
    if namespace == "cortex_m":
        return _kernel(name, step)
    name = name.removesuffix("_copy").rstrip("_")
    if name in _REORDERINGS and len({tensor.dtype for tensor in step.tensors}) == 1:
        return Role("move")
    if namespace == "aten" and name in MOVES:
        return Role("move") if _can_move(name, step) else Role("op", _CANNOT_MOVE)
    return Role("op", _why_no_kernel(name, step))


def as_unquantized(op: CpuOp) -> CpuOp:
    return op if op.reason == _CANNOT_MOVE else replace(op, reason=_NEEDS_QUANTIZING)


def _kernel(name: str, step: Step) -> Role:
    first, result = step.tensors[0], step.tensors[-1]
    if name.endswith(_IMAGE_KERNELS):
        if _lies_as(first, _CHANNELS_LAST):
            return Role("kernel")
        return Role("op", f"the kernel reads channels-last memory, and gets {_described(first)}")
    if name in _ROW_KERNELS:
        is_plain = _is_row_major(first)
    else:
        alike = (tensor for tensor in step.tensors if tensor.shape == result.shape)
        is_plain = all(_lies_as(tensor, result.dim_order) for tensor in alike)
    return Role("kernel", None if is_plain else _UNSEEN_ORDER)


def _can_move(name: str, step: Step) -> bool:
    first, result = step.tensors[0], step.tensors[-1]
    if step.is_alias:
        # The memory stays as it is, so its order must be the one that the new shape reads.
        both = (first, result)
        keeps_channels = first.shape[:2] == result.shape[:2]
        are_images = all(len(t.shape) == 4 and _lies_as(t, _CHANNELS_LAST) for t in both)
        return all(map(_is_row_major, both)) or (keeps_channels and are_images)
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
        return f"its kernel needs a channels-last input, and it gets {_described(step.tensors[0])}"
    return _NO_KERNEL


def _lies_as(tensor: ProgramTensor, dim_order: tuple[int, ...]) -> bool:
    """Whether its elements are in memory as that dim order would have them."""
    own, other = (
        [d for d in order if tensor.shape[d] != 1] for order in (tensor.dim_order, dim_order)
    )
    return own == other


def _is_row_major(tensor: ProgramTensor) -> bool:
    return _lies_as(tensor, tuple(range(len(tensor.shape))))


def _described(tensor: ProgramTensor) -> str:
    return f"dim order {tensor.dim_order}"
