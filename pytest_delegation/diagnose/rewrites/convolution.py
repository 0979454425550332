"""Convolutions, and the ops that cut an image into patches."""

import torch
import torch.nn.functional as F

from ..ops import Op
from .registry import rewrite


def _dims(op: Op) -> int:
    return len(op.shape_of("weight")) - 2


def _settings(**settings: tuple[int, ...] | int) -> str:
    """Keyword arguments, without those that have their default."""
    text = ""
    for name, value in settings.items():
        values = {value} if isinstance(value, int) else set(value)
        if values != {0 if "padding" in name else 1}:
            text += f", {name}={values.pop() if len(values) == 1 else value}"
    return text


def _pad_argument(before_and_after: list[tuple[int, int]]) -> tuple[int, ...]:
    return tuple(amount for pair in reversed(before_and_after) for amount in pair)


def _reaches(op: Op) -> list[int]:
    """How far the kernel's last element lies from its first, in each dimension."""
    pairs = zip(op.shape_of("weight")[2:], op.sizes("dilation", _dims(op)), strict=True)
    return [(size - 1) * dilation for size, dilation in pairs]


@rewrite("with the padding done first", "conv1d", "conv2d")
def padded_first(op: Op) -> str | None:
    dims = _dims(op)
    if op["padding"] == "same":
        return with_padding_first(op, [(reach // 2, reach - reach // 2) for reach in _reaches(op)])
    if op["padding"] != "valid" and max(op.sizes("stride", dims)) > 3:
        return with_padding_first(op, [(amount, amount) for amount in op.sizes("padding", dims)])
    return None


def with_padding_first(op: Op, pads: list[tuple[int, int]]) -> str | None:
    stride, dilation = op.sizes("stride", _dims(op)), op.sizes("dilation", _dims(op))
    rest = _settings(stride=stride, dilation=dilation, groups=op["groups"])
    code = f"F.{op.name}(F.pad(x, {_pad_argument(pads)}), weight, {op.optional('bias')}{rest})"
    return code if any(_pad_argument(pads)) else None


def conv3d_by_frames(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: tuple[int, ...] = (1, 1, 1),
    padding: tuple[int, ...] = (0, 0, 0),
    groups: int = 1,
) -> torch.Tensor:
    x = F.pad(x, (0, 0, 0, 0, padding[0], padding[0])) if padding[0] else x
    # Each window of frames becomes one image, with the frames among its channels.
    starts = range(0, x.shape[2] - weight.shape[2] + 1, stride[0])
    images = torch.cat([x[:, :, n : n + weight.shape[2]].flatten(1, 2) for n in starts])
    y = F.conv2d(images, weight.flatten(1, 2), bias, stride[1:], padding[1:], groups=groups)
    return y.reshape(len(starts), -1, *y.shape[1:]).permute(1, 2, 0, 3, 4)


@rewrite("as a 2D convolution over stacked frames", "conv3d")
def conv3d_as_2d(op: Op) -> str | None:
    if isinstance(op["padding"], str) or len(op.shape) != 5 or max(op.sizes("dilation", 3)) > 1:
        return None
    rest = f"{op.sizes('stride', 3)}, {op.sizes('padding', 3)}{_settings(groups=op['groups'])}"
    return f"conv3d_by_frames(x, weight, {op.optional('bias')}, {rest})"


def with_zeros_between(x: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    x = x.permute(0, *range(2, x.ndim), 1)
    for dim, stride in enumerate(strides, start=1):
        if stride > 1:
            before, after = x.shape[:dim], x.shape[dim + 1 :]
            spread = F.pad(x.reshape(-1, 1, after.numel()), (0, 0, 0, stride - 1))
            spread = spread.reshape(before.numel(), -1, after.numel())
            x = spread[:, : 1 - stride].reshape(*before, -1, *after)
    return x.permute(0, -1, *range(1, x.ndim - 1))


def flipped_kernel(weight: torch.Tensor, groups: int) -> torch.Tensor:
    kernel = weight.shape[2:]
    turned = weight.reshape(groups, -1, weight.shape[1], kernel[:-1].numel(), kernel[-1])
    return turned.rot90(2, (3, 4)).transpose(1, 2).reshape(groups * weight.shape[1], -1, *kernel)


@rewrite("as a convolution over inserted zeros", *(f"conv_transpose{n}d" for n in (1, 2, 3)))
def transposed_as_convolution(op: Op) -> str | None:
    dims = _dims(op)
    padding, extra = op.sizes("padding", dims), op.sizes("output_padding", dims)
    stride, dilation = op.sizes("stride", dims), op.sizes("dilation", dims)
    if len(op.shape) != dims + 2 or (dims == 3 and max(dilation) > 1):
        return None
    triples = zip(_reaches(op), padding, extra, strict=True)
    pads = _pad_argument([(reach - cut, reach - cut + more) for reach, cut, more in triples])
    spread = f"with_zeros_between(x, {stride})" if max(stride) > 1 else "x"
    convolve = "conv3d_by_frames" if dims == 3 else f"F.conv{dims}d"
    kernel = f"flipped_kernel(weight, {op['groups']})"
    if (dims, op["groups"]) == (2, 1):
        # ExecuTorch 1.1 takes the kernel for a constant only in this form, and not after `flip`.
        kernel = "weight.rot90(2, (2, 3)).transpose(0, 1)"
    rest = _settings(dilation=dilation, groups=op["groups"])
    return f"{convolve}(F.pad({spread}, {pads}), {kernel}, {op.optional('bias')}{rest})"


def _patch_kernel(op: Op, channels: int) -> tuple[str, str]:
    """The name and definition of a kernel that copies each element of a patch to a channel."""
    rows, columns = op.sizes("kernel_size", 2)
    name = f"PATCHES_{channels}_{rows}_{columns}"
    identity = f"torch.eye({channels * rows * columns})"
    return name, f"{name} = {identity}.reshape(-1, {channels}, {rows}, {columns})"


@rewrite("as a convolution", "im2col")
def unfold_as_convolution(op: Op) -> str | None:
    if len(op.shape) != 4:
        return None
    kernel, definition = _patch_kernel(op, op.shape[1])
    rest = _settings(**{name: op.sizes(name, 2) for name in ("stride", "padding", "dilation")})
    return f"{definition}\nF.conv2d(x, {kernel}{rest}).flatten(2)"


@rewrite("as a transposed convolution", "col2im")
def fold_as_convolution(op: Op) -> str | None:
    if len(op.shape) != 3:
        return None
    kernel, definition = _patch_kernel(op, op.result_shape[1])
    settings = {name: op.sizes(name, 2) for name in ("stride", "padding", "dilation")}
    sizes = zip(op.result_shape[2:], op.sizes("kernel_size", 2), *settings.values(), strict=True)
    steps = [divmod(n + 2 * pad - gap * (k - 1) - 1, stride) for n, k, stride, pad, gap in sizes]
    rest = _settings(**settings, output_padding=tuple(left_over for _, left_over in steps))
    patches = tuple(count + 1 for count, _ in steps)
    return f"{definition}\nF.conv_transpose2d(x.unflatten(2, {patches}), {kernel}{rest})"
