"""The accumulators of a convolution, a depthwise convolution or a U85's matrix product."""

from typing import Any

import numpy as np

from .feature_maps import output_shape, read_input
from .memory import Array, Memory
from .stream import Operation
from .weights import Weights
from .window import Window


def convolve(op: Operation, memory: Memory, all_weights: Weights) -> Array:
    window, (height, width, outputs) = Window.of(op), output_shape(op)
    is_depthwise = op.name == "DEPTHWISE"
    inputs = outputs if is_depthwise else op.size("IFM_DEPTH")
    values = window.read_input(op, memory, inputs)
    if op.npu.is_u85 and not is_depthwise and op.number("CONV", "weights_ifm2"):
        weights = read_input(op, memory, "IFM2", (1, outputs, inputs))[0]
        product: Array = values @ weights.T
        return product
    weights = all_weights.of(op, memory)
    exact = _exact_float_type(values, weights)
    windows, weights = window.over(values.astype(exact)), weights.astype(exact)
    if is_depthwise:
        # With the channels last, NumPy's inner loop runs along memory.
        sums = np.einsum("hwcyx,yxc->hwc", windows, weights[:, 0].transpose(1, 2, 0).copy())
    else:
        sums = windows.reshape(height * width, -1) @ weights.reshape(outputs, -1).T
    accumulators: Array = sums.astype(np.int64).reshape(height, width, outputs)
    return accumulators


def _exact_float_type(values: Array, weights: Array) -> type[np.floating[Any]]:
    """Floats multiply far faster than integers, and are exact while each sum fits their digits."""
    largest_sum = int(np.abs(weights).reshape(len(weights), -1).sum(axis=1).max())
    largest_value = max(values.max(initial=0), -values.min(initial=0))
    return np.float32 if largest_sum * int(largest_value) < 2**24 else np.float64
