"""An elementwise operation, up to and with the output's scale.

See `GenerateScalingForElementwise` in both `*_register_cs_generator.cpp`. The `*_constraints.cpp`
say where a scale does not apply.
"""

from collections.abc import Callable

import numpy as np

from .feature_maps import as_element, dtype_of, output_shape, read_input
from .memory import Array, Memory
from .rounding import rounded_for_output, scaled
from .stream import Operation, signed

_UNARY = ("ABS", "CLZ", "LRELU", "NOT")
# True is -1.
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "MUL": np.multiply,
    "ADD": np.add,
    "SUB": np.subtract,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "ABS": np.abs,
    "CLZ": lambda a: 32 - np.frexp(a & 0xFFFFFFFF)[1].astype(np.int64),
    "SHL": lambda a, b: a << (b & 63),
    "DIV": lambda a, b: np.sign(a) * np.sign(b) * (np.abs(a) // np.maximum(1, np.abs(b))),
    "CMP_EQ": lambda a, b: np.where(a == b, -1, 0),
    "CMP_NE": lambda a, b: np.where(a != b, -1, 0),
    "CMP_GE": lambda a, b: np.where(a >= b, -1, 0),
    "CMP_GT": lambda a, b: np.where(a > b, -1, 0),
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "NOT": np.invert,
    "AND_NOT": lambda a, b: a & ~b,
}


def elementwise(op: Operation, memory: Memory) -> Array:
    mode = op.choice("ELEMENTWISE", "mode")
    values = _on_u85(op, memory, mode) if op.npu.is_u85 else _on_u55(op, memory, mode)
    return np.broadcast_to(values, output_shape(op))


def _computed(op: Operation, mode: str, operands: list[Array]) -> Array:
    if mode not in ("SHR", "LSR"):
        return _FUNCTIONS[mode](*operands)
    a, b = np.broadcast_arrays(*operands)
    if mode == "SHR":
        return rounded_for_output(op, a, 1, b & 63)
    # The bits are those of the input's type, and a shift by nothing keeps the sign.
    unsigned = a.astype(f"u{dtype_of(op, 'IFM').itemsize}").astype(np.int64)
    return np.where(b == 0, a, unsigned >> (b & 63))


def _read(op: Operation, memory: Memory, name: str, broadcast_axes: str) -> Array:
    height, width, depth = (
        1 if axis in broadcast_axes else size
        for axis, size in zip("HWC", output_shape(op), strict=True)
    )
    return read_input(op, memory, name, (height, width, depth))


def _scalar(op: Operation, name: str, value: int) -> Array:
    return np.full((1, 1, 1), value - as_element(op, name, f"{name}_ZERO_POINT"), np.int64)


def _on_u55(op: Operation, memory: Memory, mode: str) -> Array:
    operands = [_read(op, memory, "IFM", "")]
    if mode not in _UNARY:
        operands.append(_u55_second_input(op, memory))
        # Only IFM2 can be broadcast, so the two may have changed places.
        if op.choice("IFM2_BROADCAST", "operand_order") == "ORDER_A":
            operands.reverse()
    if mode in ("ADD", "SUB"):
        operands = _u55_scaled_operands(op, *operands)
    values = operands[0] if mode == "LRELU" else _computed(op, mode, operands)
    if op.choice("OFM_PRECISION", "scale_mode") != "GLOBAL":
        return values
    is_wide = max(dtype_of(op, "IFM").itemsize, dtype_of(op, "OFM").itemsize) > 2
    scale = 1 if is_wide else op.number("OFM_SCALE", "scale")
    result = rounded_for_output(op, values, scale, op.number("OFM_SCALE", "shift"))
    if mode == "MUL" and (dtype := dtype_of(op, "OFM")).itemsize == 4:
        # A product saturates on real boards, where a left shift keeps its low bits.
        return result.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.where(values < 0, result, values) if mode == "LRELU" else result


def _u55_second_input(op: Operation, memory: Memory) -> Array:
    if op.number("IFM2_BROADCAST", "broadcast_constant"):
        return _scalar(op, "IFM2", as_element(op, "IFM2", "IFM2_SCALAR"))
    axes = [axis for axis in "HWC" if op.number("IFM2_BROADCAST", f"broadcast_{axis.lower()}")]
    return _read(op, memory, "IFM2", "".join(axes))


def _u55_scaled_operands(op: Operation, a: Array, b: Array) -> list[Array]:
    scale, scale_mode = op.number("OPA_SCALE", "scale"), op.choice("IFM_PRECISION", "scale_mode")
    if scale_mode == "OPA_OPB_16":
        return [a * (scale & 0xFFFF), b * op.number("OPB_SCALE", "scale")]
    # One operand gets the whole scale. The other gets half of a fixed left shift.
    left_shift = 20 if dtype_of(op, "IFM").itemsize == 1 else 15
    shift, rounding = op.number("OPA_SCALE", "shift"), op.choice("IFM_PRECISION", "round_mode")
    if scale_mode == "OPA_32":
        return [scaled(a, scale, shift, rounding, left_shift), b << left_shift - 1]
    return [a << left_shift - 1, scaled(b, scale, shift, rounding, left_shift)]


def _on_u85(op: Operation, memory: Memory, mode: str) -> Array:
    names = ["IFM"] if mode in _UNARY else ["IFM", "IFM2"]
    inputs = {name: _u85_input(op, memory, name) for name in names}
    if mode == "LRELU":
        # The second input's scale holds the slope.
        x = inputs["IFM"]
        values = np.where(x < 0, _u85_scaled(op, "IFM2", x), _u85_scaled(op, "IFM", x))
    else:
        values = _computed(op, mode, [_u85_scaled(op, name, x) for name, x in inputs.items()])
    is_wide_product = mode == "MUL" and dtype_of(op, "IFM").itemsize > 2
    scale = 1 if is_wide_product else op.number("OFM_SCALE", "scale")
    return rounded_for_output(op, values, scale, op.number("OFM_SCALE", "shift"))


def _u85_input(op: Operation, memory: Memory, name: str) -> Array:
    broadcast = op.choice(f"{name}_BROADCAST", "broadcast_mode")
    if broadcast == "SCALAR":
        return _scalar(op, name, signed(op.number("OP_SCALAR", "scalar"), 32))
    return _read(op, memory, name, broadcast.replace("NONE", ""))


def _u85_scaled(op: Operation, name: str, values: Array) -> Array:
    register = f"{name}_SCALE"
    scale, shift, dbl_rnd = (op.number(register, field) for field in ("scale", "shift", "dbl_rnd"))
    return scaled(values, scale, shift, op.choice(register, "round_mode"), dbl_rnd)
