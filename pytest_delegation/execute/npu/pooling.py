"""The accumulators of a pool. Vela also uses pools to copy, rescale, transpose and reduce."""

import numpy as np

from .feature_maps import output_shape
from .memory import Array, Memory
from .stream import Operation
from .window import Window

# Padding with this never wins a maximum, nor its negative a minimum.
_LOWEST = -(2**62)
# An argmax leaves its index here, and Vela sets the output's shift to match.
_INDEX_SHIFT = 16
_TAPS = (-2, -1)


def pool(op: Operation, memory: Memory) -> Array:
    mode, window, shape = op.choice("POOL", "mode"), Window.of(op), output_shape(op)
    if mode == "NONE":
        # It only passes on the accumulators that it was started with.
        return np.zeros(shape, np.int64)
    depth = op.size("IFM_DEPTH") if mode == "REDUCE_SUM" else shape[2]
    values = window.read_input(op, memory, depth)
    result: Array
    if mode == "MAX":
        result = window.over(values, _LOWEST).max(_TAPS)
    elif mode == "MIN":
        result = window.over(values, -_LOWEST).min(_TAPS)
    elif mode in ("ARGMAX_X", "ARGMAX_Y"):
        across = -2 if mode == "ARGMAX_X" else -1
        result = window.over(values, _LOWEST).max(across).argmax(-1) << _INDEX_SHIFT
    else:
        result = window.over(values).sum(_TAPS)
    if mode == "REDUCE_SUM":
        result = np.broadcast_to(result.sum(-1, keepdims=True), shape)
    # Without padding, a U55 leaves the division to the output's scale.
    if mode == "AVERAGE" and (op.npu.is_u85 or window.is_padded):
        counts = np.maximum(1, window.over(np.ones_like(values[..., :1])).sum(_TAPS))
        result = np.sign(result) * ((np.abs(result) + counts // 2) // counts)
    return result
