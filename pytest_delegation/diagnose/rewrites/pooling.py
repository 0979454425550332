"""Pooling and resizing. A U55 pools with strides up to 3, and in only two dimensions."""

import math
from itertools import zip_longest

import torch
import torch.nn.functional as F
from torch.fx import Node

from ...execute.graphs.exported import named_arguments, short_name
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


# `F.interpolate` and `nn.Upsample`.


_NEAREST = tuple(f"upsample_nearest{dims}d" for dims in (1, 2, 3))
_EXACT = tuple(f"_upsample_nearest_exact{dims}d" for dims in (1, 2, 3))
_MODES = {
    **dict.fromkeys(_NEAREST[:2], "nearest"),
    **dict.fromkeys(_EXACT[:2], "nearest-exact"),
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "bilinear",
    "upsample_bicubic2d": "bicubic",
}


def _whole_factors(op: Op) -> tuple[int, ...] | None:
    ratios = [after / before for before, after in zip(op.shape, op.result_shape, strict=True)][2:]
    is_whole = all(ratio.is_integer() for ratio in ratios)
    # A factor of 2.1 can give twice the size, and still picks other elements.
    is_as_asked = list(op.get("scale_factors") or ratios) == ratios
    return tuple(map(int, ratios)) if is_whole and is_as_asked else None


def repeat_elements(x: torch.Tensor, factors: tuple[int, ...]) -> torch.Tensor:
    # The NPU copies several times faster with the channels last.
    x = x.permute(0, *range(2, x.ndim), 1)
    for dim, factor in enumerate(factors, start=1):
        column = x.reshape(-1, 1, x.shape[dim + 1 :].numel())
        x = column.expand(-1, factor, -1).reshape(*x.shape[:dim], -1, *x.shape[dim + 1 :])
    return x.permute(0, -1, *range(1, x.ndim - 1))


@rewrite("by repeating elements", *_NEAREST, *_EXACT)
def nearest_by_repeating(op: Op) -> str | None:
    factors = _whole_factors(op)
    return f"repeat_elements(x, {factors})" if factors else None


def bilinear_by_convolution(x: torch.Tensor, factor: int) -> torch.Tensor:
    taps = [0.5, *[1.0] * (factor - 1), 0.5]
    kernel = [[row * column / factor**2 for column in taps] for row in taps]
    weight = torch.tensor([[kernel]] * x.shape[1])
    x = F.pad(F.interpolate(x, scale_factor=factor), [factor // 2] * 4, mode="replicate")
    return F.conv2d(x, weight, groups=x.shape[1])


@rewrite("as nearest, and a blur", "upsample_bilinear2d")
def bilinear_as_blur(op: Op) -> str | None:
    factors = _whole_factors(op)
    if op["align_corners"] or factors not in ((2, 2), (4, 4), (8, 8)):
        return None
    return f"bilinear_by_convolution(x, {factors[0]})"


def _matrix(op: Op, dim: int) -> tuple[str, str]:
    """The name and definition of the matrix that resizes one dimension."""
    mode, before, after = _MODES[op.name], op.shape[dim], op.result_shape[dim]
    aligned = "_aligned" if op.get("align_corners") else ""
    name = f"{mode}_{before}_to_{after}{aligned}".upper().replace("-", "_")
    # Resizing the identity gives the matrix. Two-dimensional modes need a dimension to spare.
    spare = [1] * (len(op.shape) - 3)
    scales = op.get("scale_factors")
    size = f"scale_factor={(*spare, scales[dim - 2])}" if scales else f"size={(*spare, after)}"
    corners = ", align_corners=True" if op.get("align_corners") else ""
    identity = f"torch.eye({before}).reshape({(1, before, *spare, before)})"
    resized = f"F.interpolate({identity}, {size}, mode={mode!r}{corners})"
    return name, f"{name} = {resized}.reshape({before}, {after}).T.contiguous()"


@rewrite("as a product with fixed matrices", *_MODES)
def resize_by_matrices(op: Op) -> str:
    columns, definition = _matrix(op, len(op.shape) - 1)
    if len(op.shape) == 3:
        return f"{definition}\nF.linear(x, {columns})"
    rows, other = _matrix(op, 2)
    definitions = "\n".join(dict.fromkeys([definition, other]))
    # A transpose holds its tensor twice, so the larger of input and result gets none.
    if math.prod(op.result_shape) > math.prod(op.shape):
        resized = f"F.linear(F.linear(x.transpose(2, 3), {rows}).transpose(2, 3), {columns})"
    else:
        resized = f"F.linear(F.linear(x, {columns}).transpose(2, 3), {rows}).transpose(2, 3)"
    return f"{definitions}\n{resized}"
