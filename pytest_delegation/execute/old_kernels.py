"""Kernels that older releases of ExecuTorch get wrong, by reading memory that is not theirs.

Running one alone does not show that, since the result depends on what lies in that memory. Arm's
firmware has shown both.
"""

from typing import Any

import numpy as np
from executorch.exir import schema

from . import pte

# ExecuTorch stores a program's constants one after another, each at a multiple of this.
_ALIGNMENT = 16


def fault_in_release(release: tuple[int, ...], program: Any, plan: Any, call: Any) -> str | None:
    """What that release's kernel does wrong in this call, and what mends it."""
    op = pte.op_of(plan, call)
    if release < (1, 2) and op == "aten._native_batch_norm_legit.no_stats_out":
        return (
            "before ExecuTorch 1.2, the kernel adds its sums to whatever its results' memory holds"
            "\nUpgrade ExecuTorch, in the firmware too"
        )
    is_per_channel = op == "quantized_decomposed.dequantize_per_channel.out"
    if release < (1, 5) and is_per_channel and _misreads(program, plan.values[call.args[2]].val):
        return (
            "before ExecuTorch 1.5, the kernel reads int32 zero points as int64, past their end"
            "\nUpgrade ExecuTorch, in the firmware too, or quantize these weights per tensor"
        )
    return None


def _misreads(program: Any, zero_points: Any) -> bool:
    """Zero points of 0 are read rightly, if as many zeros happen to follow them in the file."""
    if not isinstance(zero_points, schema.Tensor):
        return False
    if zero_points.scalar_type != schema.ScalarType.INT:
        return False
    if (own := pte.constant_bytes(program, zero_points)) is None:
        return True
    read = b""
    for constant in program.constant_buffer[zero_points.data_buffer_idx :]:
        read += bytes(constant.storage[: 2 * len(own)]) + bytes(-len(constant.storage) % _ALIGNMENT)
        if len(read) >= 2 * len(own):
            as_int64 = np.frombuffer(read[: 2 * len(own)], "<i8")
            return not np.array_equal(as_int64, np.frombuffer(own, "<i4"))
    return True
