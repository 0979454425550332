"""Pooling. A U55 takes strides up to 3, and only two dimensions."""

from itertools import zip_longest

import torch
from torch.fx import Node

from ...graphs.exported import named_arguments, short_name
from ..ops import Op
from .registry import rewrite
from .shapes import every_nth  # noqa: F401 (named in the code of a rewrite)

_LARGEST_STRIDE = 3
_KINDS = ("avg", "max", "adaptive_avg", "adaptive_max")
_POOLS = tuple(f"{kind}_pool{dims}d" for kind in _KINDS for dims in (1, 2))
_VOLUME_POOLS = tuple(f"{kind}_pool3d" for kind in _KINDS)

Sizes = tuple[int, ...]


def _dims(op: Op) -> int:
    return int(op.name[-2])


def _kind(op: Op) -> str:
    return "avg" if "avg" in op.name else "max"


def _windows(op: Op) -> tuple[Sizes, Sizes] | None:
    """The kernel and the stride of a pool that has nothing else to it."""
    dims = _dims(op)
    if len(op.shape) != dims + 2 or not op.uses_only_its_first_result:
        return None
    if op.name.startswith("adaptive"):
        kernel, left_over = zip(*map(divmod, op.shape[2:], op.result_shape[2:]), strict=True)
        return None if any(left_over) else (kernel, kernel)
    is_dilated = _kind(op) == "max" and max(op.sizes("dilation", dims)) > 1
    if (
        is_dilated
        or any(op.sizes("padding", dims))
        or op["ceil_mode"]
        or op.get("divisor_override")
    ):
        return None
    kernel = op.sizes("kernel_size", dims)
    return kernel, op.sizes("stride", dims) or kernel


def _is_global(op: Op) -> bool:
    windows = _windows(op)
    return windows is not None and windows[0] == op.shape[2:]


def _with_stride_one(op: Op) -> tuple[str, Sizes] | None:
    """For a pool whose stride is too large: its code without the stride, and the stride."""
    windows = _windows(op)
    if not windows or max(windows[1]) <= _LARGEST_STRIDE:
        return None
    return _in_2d(op, [(windows[0], (1,))]), windows[1]


def _small_factors(size: int) -> list[int]:
    for factor in range(_LARGEST_STRIDE, 1, -1):
        if size % factor == 0:
            return [factor, *_small_factors(size // factor)]
    return [size] if size > 1 else []


def _in_2d(op: Op, steps: list[tuple[Sizes, Sizes]]) -> str:
    code = "x.unsqueeze(2)" if _dims(op) == 1 else "x"
    for kernel, stride in steps:
        code = f"F.{_kind(op)}_pool2d({code}, {_pair(kernel)}, {_pair(stride)})"
    return f"{code}.squeeze(2)" if _dims(op) == 1 else code


def _pair(sizes: Sizes, filler: int = 1) -> int | Sizes:
    rows, columns = (filler, *sizes)[-2:]
    return rows if rows == columns else (rows, columns)


@rewrite("with its stride spelled out", "max_pool2d")
def pool_with_stride(op: Op) -> str | None:
    windows = _windows(op)
    is_left_out = windows and not op["stride"] and max(windows[1]) <= _LARGEST_STRIDE
    return _in_2d(op, [windows]) if windows and is_left_out else None


def _is_never_negative(node: Node) -> bool:
    name = short_name(node)
    if name in ("cat", "max_pool2d", "dropout"):
        return all(map(_is_never_negative, node.all_input_nodes))
    is_bounded = name == "hardtanh" and named_arguments(node).get("min_val", -1) >= 0
    return is_bounded or name in ("relu", "relu6", "sigmoid", "hardsigmoid")


@rewrite("without ceil_mode", "max_pool2d")
def pool_without_ceil_mode(op: Op) -> str | None:
    if not op["ceil_mode"] or max(op.sizes("dilation", 2)) > 1:
        return None
    kernel, padding = op.sizes("kernel_size", 2), op.sizes("padding", 2)
    stride = op.sizes("stride", 2) or kernel
    # How far the last window reaches beyond the padding.
    rows, columns = (
        max(0, (op.result_shape[n] - 1) * stride[n] + kernel[n] - op.shape[n] - 2 * padding[n])
        for n in (-2, -1)
    )
    # A zero never wins against values that are not negative.
    if (rows or columns) and not _is_never_negative(op.tensors["x"]):
        return None
    padded = f"F.pad(x, (0, {columns}, 0, {rows}))" if rows or columns else "x"
    return f"F.max_pool2d({padded}, {_pair(kernel)}, {_pair(stride)}, {_pair(padding)})"


@rewrite("as an adaptive pool", "avg_pool2d")
def pool_as_adaptive(op: Op) -> str | None:
    return "F.adaptive_avg_pool2d(x, 1)" if _is_global(op) else None


@rewrite("as a reduction", *_POOLS, *_VOLUME_POOLS)
def pool_as_reduction(op: Op) -> str | None:
    if not _is_global(op):
        return None
    reduce = "mean" if _kind(op) == "avg" else "amax"
    return f"x.flatten(2).{reduce}(2).reshape(*x.shape[:2]{', 1' * _dims(op)})"


@rewrite("as pools of 2 and 3", *_POOLS)
def smaller_pools(op: Op) -> str | None:
    windows = _windows(op)
    if not windows or windows[0] != windows[1]:
        return None
    steps = list(zip_longest(*map(_small_factors, windows[0]), fillvalue=1))
    is_the_same = op.name in ("avg_pool2d", "max_pool2d") and len(steps) == 1
    if is_the_same or not steps or max(map(max, steps)) > _LARGEST_STRIDE:
        return None
    return _in_2d(op, [(step, step) for step in steps])


@rewrite("in two dimensions", "avg_pool1d", "max_pool1d")
def pool_in_2d(op: Op) -> str | None:
    kernel = op.sizes("kernel_size", 1)
    stride = op.sizes("stride", 1) or kernel
    if len(op.shape) != 3 or op["ceil_mode"] or stride[0] > _LARGEST_STRIDE:
        return None
    arguments = f"{_pair(kernel)}, {_pair(stride)}, {_pair(op.sizes('padding', 1), 0)}"
    if _kind(op) == "avg":
        arguments += f", count_include_pad={op['count_include_pad']}"
    else:
        arguments += f", {_pair(op.sizes('dilation', 1))}"
    return f"F.{_kind(op)}_pool2d(x.unsqueeze(2), {arguments}).squeeze(2)"


@rewrite("with stride 1, and a slice", *_POOLS)
def pool_then_slice(op: Op) -> str | None:
    if not (dense := _with_stride_one(op)):
        return None
    code, stride = dense
    steps = ", ".join(f"::{step}" for step in stride)
    return f"{code}[..., {steps}]"


@rewrite("with stride 1, and a reshape", *_POOLS)
def pool_then_reshape(op: Op) -> str | None:
    if not (dense := _with_stride_one(op)):
        return None
    code, stride = dense
    for dim, step in enumerate(stride, start=2):
        code = f"every_nth({code}, {dim}, {step})" if step > 1 else code
    return code


def pool_in_two_passes(
    x: torch.Tensor, kind: str, kernel: tuple[int, ...], stride: tuple[int, ...]
) -> torch.Tensor:
    pool = getattr(torch.nn.functional, f"{kind}_pool2d")
    batch, channels, depth = x.shape[:3]
    planes = pool(x.flatten(1, 2), kernel[1:], stride[1:])
    columns = planes.reshape(batch, channels, depth, -1)
    pooled: torch.Tensor = pool(columns, (kernel[0], 1), (stride[0], 1))
    return pooled.reshape(batch, channels, -1, *planes.shape[2:])


@rewrite("as two 2D pools", *_VOLUME_POOLS)
def pool_3d_as_2d(op: Op) -> str | None:
    windows = _windows(op)
    return windows and f"pool_in_two_passes(x, {_kind(op)!r}, {windows[0]}, {windows[1]})"


@rewrite("without its sign", "lp_pool2d")
def lp_pool_of_squares(op: Op) -> str | None:
    if op["exponent"] != 2 or op["ceil_mode"]:
        return None
    kernel = op.sizes("kernel_size", 2)
    pooled = f"F.avg_pool2d(x * x, {_pair(kernel)}, {_pair(op.sizes('stride', 2) or kernel)})"
    return f"({pooled} * {kernel[0] * kernel[1]}).sqrt()"
