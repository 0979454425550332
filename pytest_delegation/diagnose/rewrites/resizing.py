"""`F.interpolate` and `nn.Upsample`."""

import torch
import torch.nn.functional as F

from ..ops import Op
from .registry import rewrite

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
    return (
        f"{definitions}\nF.linear(F.linear(x, {columns}).transpose(2, 3), {rows}).transpose(2, 3)"
    )
