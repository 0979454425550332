"""The accumulators of a U85's resize. `GenerateResizeOp` sets its registers from TOSA's RESIZE."""

import numpy as np

from .feature_maps import output_shape, read_input
from .memory import Array, Memory
from .stream import Operation, signed

# The result stands this far to the left, and Vela adds as much to the output's shift.
_RESULT_SHIFT = 16


def resize(op: Operation, memory: Memory) -> Array:
    height, width, depth = output_shape(op)
    # The kernel's registers hold the size of the input.
    shape = op.size("KERNEL_HEIGHT"), op.size("KERNEL_WIDTH"), depth
    values = read_input(op, memory, "IFM", shape)
    rows = _along_first_axis(op, "Y", values, height)
    columns = _along_first_axis(op, "X", rows.swapaxes(0, 1), width)
    accumulators: Array = columns.swapaxes(0, 1) << _RESULT_SHIFT
    return accumulators


def _along_first_axis(op: Operation, axis: str, values: Array, size: int) -> Array:
    # Positions are counted in fractions of an input element, of which it has this many.
    unit, steps = op.size(f"RESIZE_{axis}_SCALE_N"), f"RESIZE_{axis}"
    step = op.number(steps, "one_step_int") * unit + op.number(steps, "one_step_mod")
    offset = signed(op[f"RESIZE_{axis}_OFFSET"], 12)
    index, fraction = np.divmod(np.arange(size) * step + offset, unit)
    before, after = (values.take(index + n, axis=0, mode="clip") for n in (0, 1))
    mode, fraction = op.choice("RESIZE", "mode"), fraction[:, None, None]
    if mode == "BILINEAR":
        blend: Array = before * (unit - fraction) + after * fraction
        return blend
    return np.where((2 * fraction >= unit) & (mode == "NEAREST"), after, before)
