"""Multiply and shift, in the NPU's ways of rounding.

`Scale` in `compiler/graphir_optimiser.cpp` states them.
"""

from typing import Any

import numpy as np

from .memory import Array
from .stream import Operation


def scaled(
    values: Array, scale: Array | int, shift: Array | int, rounding: str, dbl_rnd: int = 0
) -> Array:
    """Double rounding rounds once more at bit 31 less `dbl_rnd`, if the shift goes beyond that."""
    product = values * scale
    if not np.any(shift):
        return product
    unit = np.int64(1) << shift
    added: Any = unit >> 1
    if rounding.startswith("DOUBLE"):
        second = np.where(shift > 31 - dbl_rnd, 2**30 >> dbl_rnd, 0)
        is_symmetric = rounding == "DOUBLE_SYMMETRIC"
        added = added + (np.where(values < 0, -second, second) if is_symmetric else second)
    elif rounding == "SYMMETRIC":
        added = added - ((values < 0) & (shift > 0))
    elif rounding == "TRUNCATE_TO_ZERO":
        added = np.where(values < 0, unit - 1, 0)
    elif rounding == "TRUNCATE_TO_LOWER":
        added = 0
    product += added
    product >>= shift
    return product


def rounded_for_output(
    op: Operation, values: Array, scale: Array | int, shift: Array | int
) -> Array:
    if op.npu.is_u85:
        rounding, dbl_rnd = op.choice("OFM_SCALE", "round_mode"), op.number("OFM_SCALE", "dbl_rnd")
        return scaled(values, scale, shift, rounding, dbl_rnd)
    return scaled(values, scale, shift, op.choice("OFM_PRECISION", "round_mode"))
