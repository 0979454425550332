"""The shapes and arguments that a CMSIS-NN kernel refuses or gets wrong, in any dim order.

ExecuTorch's Python reference ops compute them all rightly, so comparing numbers cannot show this.
The rules come from CMSIS-NN's C and ExecuTorch's C++ around it. Those for convolutions were held
against CMSIS-NN's C of July 2026, compiled for a Cortex-M55 and run on QEMU with over 10,000 shapes
each, and miss no shape that goes wrong there. ExecuTorch 1.6 pins CMSIS-NN 8.0.0, whose source we
did not have.
"""

import math
from typing import NamedTuple

from ...core.findings import ProgramTensor
from ..roles import Step

_MOST_DIMS = 4
# With more input channels and a stride of up to 2, a transposed convolution runs as a plain one.
_MOST_CHANNELS_SPREAD = 16
_WEIGHT_ORDERS = {
    "cortex_m.quantized_conv2d": (0, 3, 1, 2),
    "cortex_m.quantized_depthwise_conv2d": (3, 0, 1, 2),
    "cortex_m.quantized_linear": (0, 1),
}


class _Image(NamedTuple):
    height: int
    width: int
    channels: int


def order_of_weights(op: str) -> tuple[int, ...] | None:
    """The permutation that gives a kernel's weights the dims that they have in PyTorch."""
    return _WEIGHT_ORDERS.get(op.rpartition(".")[0].removesuffix("_nhwc"))


def why_unsupported(step: Step, has_mve: bool | None) -> str | None:
    """`has_mve` is None if the core is not known. Only a serialized step has its arguments."""
    name = step.op.split(".")[1].removesuffix("_nhwc")
    if not step.arguments:
        return None
    if name in ("maximum", "minimum") and math.prod(step.tensors[-1].shape[:-_MOST_DIMS]) > 1:
        return (
            "the kernel computes only the last four dims, and leaves the rest of its result "
            "unwritten\nFlatten the first dims before it, and reshape the result"
        )
    if name in ("pad", "transpose") and len(step.tensors[0].shape) > _MOST_DIMS:
        return "the kernel refuses a tensor with more than four dims\nFlatten some dims before it"
    if name == "pad" and min(*step.arguments[1], *step.arguments[2]) < 0:
        return (
            "the kernel cannot take a negative amount, and then writes outside its result\n"
            "Cut the tensor with a slice, and pad only by the positive amounts"
        )
    if name in ("quantized_conv2d", "quantized_depthwise_conv2d"):
        return _of_one_row(step, has_mve)
    return _of_transposed(step) if name == "quantized_transpose_conv2d" else None


def _image(step: Step, tensor: ProgramTensor) -> _Image:
    dims = (1, 2, 3) if "_nhwc" in step.op else (2, 3, 1)
    return _Image(*(tensor.shape[dim] for dim in dims))


def _of_one_row(step: Step, has_mve: bool | None) -> str | None:
    """With MVE, `arm_convolve_1_x_n_s8` expects the padding that TensorFlow's SAME gives."""
    given, weight, _, (_, stride), (top, padding, *_), dilation = step.arguments[:6]
    image, result = _image(step, given), _image(step, step.tensors[-1])
    _, kernel_height, kernel, channels = weight.shape
    is_depthwise = "depthwise" in step.op
    if has_mve is None:
        # Only the version for MVE does with less scratch. An older ExecuTorch passes none.
        scratch = step.arguments[-2]
        is_small = isinstance(scratch, ProgramTensor) and scratch.shape[0] < 4 * kernel * channels
        has_mve = is_small and not is_depthwise
    # A depthwise convolution that spreads one channel is run as a plain one.
    is_plain = image.channels == 1 < channels if is_depthwise else image.channels == channels
    is_one_row = (image.height, kernel_height, dilation[1]) == (1, 1, 1)
    is_pointwise = (kernel, padding, top, dilation[0]) == (1, 0, 0, 1)
    if not (has_mve and is_plain and is_one_row) or is_pointwise or stride * image.channels % 4:
        return None
    advice = (
        "Pad the input with F.pad and cut it, so that the last window ends on its last column, "
        "and give the convolution no padding"
    )
    overhang = (result.width - 1) * stride + kernel - image.width
    # C's remainder has the sign of the dividend.
    right_padding = padding + int(math.fmod(overhang, 2))
    if padding + right_padding != overhang:
        return (
            f"with MVE, the kernel for one row refuses a width of {image.width} with this kernel "
            f"size, stride and padding\n{advice}"
        )
    left_windows = math.ceil(padding / stride)
    right_windows = max(1, math.ceil(right_padding / stride)) if right_padding else 0
    if left_windows + right_windows > result.width:
        # CMSIS-NN hands such a short row to the general kernel.
        return None
    # CMSIS-NN takes the first window at the right edge to overhang by exactly one column.
    window_end = (result.width - right_windows) * stride - padding + kernel
    if top or (right_windows and window_end != image.width + 1):
        return (
            "with MVE, the kernel for one row computes wrong numbers at the edge for a width of "
            f"{image.width} with this kernel size, stride and padding\n{advice}"
        )
    return None


def _of_transposed(step: Step) -> str | None:
    """`arm_transpose_conv_s8` writes `stride` rows for each row of its input, the last one too."""
    given, weight, _, strides, (top, *_) = step.arguments[:5]
    runs_as_plain = _image(step, given).channels > _MOST_CHANNELS_SPREAD and max(strides) <= 2
    if runs_as_plain or weight.shape[1] - top >= strides[0]:
        return None
    return (
        "the kernel writes rows past the end of its result, since the stride is larger than the "
        "kernel's height less its padding\nUse less padding, and cut the result instead"
    )
