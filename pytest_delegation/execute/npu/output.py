"""What happens to a result on its way out: the scale, the zero point, the clamp and the table.

`GenerateActivation`, in both `*_register_cs_generator.cpp`, sets the last two.
"""

import numpy as np

from .errors import ProgramFault
from .feature_maps import as_element, dtype_of
from .memory import INTERNAL, Array, Memory
from .rounding import rounded_for_output
from .stream import Operation
from .window import Window

_RECORD_SIZE = 10
_TABLES_SIZE = 2048
_U55_SLOT_SIZE = 256
# By the U85's names for them: the type of the index, and of the result.
_TABLE_TYPES = {
    "LUT_U8_U8": ("u1", "u1"),
    "LUT_S8_S8": ("i1", "i1"),
    "LUT_S8_S16": ("i1", "i2"),
    "LUT_S8_S32": ("i1", "i4"),
    "LUT_S16_S16": ("i2", "i2"),
    "LUT_S16_S32": ("i2", "i4"),
}
# A 16-bit index picks one of 512 pairs of base and slope. These low bits of it interpolate.
_FRACTION_BITS = 7


def with_output_scale(op: Operation, memory: Memory, accumulators: Array) -> Array:
    if op.choice("OFM_PRECISION", "scale_mode") == "GLOBAL":
        scale, shift = op.number("OFM_SCALE", "scale"), op.number("OFM_SCALE", "shift")
        return rounded_for_output(op, accumulators, scale, shift)
    if not _reads_channel_scales(op):
        return accumulators
    bias, scales, shifts = _per_channel(op, memory)
    return rounded_for_output(op, accumulators + bias, scales, shifts)


def _reads_channel_scales(op: Operation) -> bool:
    """A U55's max pool and its padded average pool do not, whatever `scale_mode` says."""
    if op.npu.is_u85 or op.name != "POOL":
        return True
    mode = op.choice("POOL", "mode")
    return mode != "MAX" and not (mode == "AVERAGE" and Window.of(op).is_padded)


def _per_channel(op: Operation, memory: Memory) -> tuple[Array, Array, Array]:
    """Each channel's bias, scale and shift. See `EncodeBias` in the `*_weight_encoder.cpp`."""
    records = np.empty((op.size("OFM_DEPTH"), _RECORD_SIZE), np.int64)
    streams = 1 if op.npu.is_u85 else op.npu.cores
    for core in range(min(streams, len(records))):
        name, length = f"SCALE{core or ''}", records[core::streams].size
        if op.number(f"{name}_LENGTH", "length") < length:
            raise ProgramFault("has fewer scales than channels")
        data = memory.read_written(op["SCALE_REGION"], op.address(f"{name}_BASE"), length, "scales")
        records[core::streams] = np.frombuffer(data, np.uint8).reshape(-1, _RECORD_SIZE)
    bias_size, shift_at = 5, 9
    if op.npu.is_u85:
        bias_size, shift_at = 4 if op.choice("ACC_FORMAT", "acc_format") == "I32" else 6, 8
    unused_bits = 64 - 8 * bias_size
    bias = _little_endian(records[:, :bias_size]) << unused_bits >> unused_bits
    return bias, _little_endian(records[:, bias_size:shift_at]), records[:, shift_at] & 0x3F


def _little_endian(rows: Array) -> Array:
    numbers: Array = rows @ (256 ** np.arange(rows.shape[1], dtype=np.int64))
    return numbers


def activated(op: Operation, memory: Memory, values: Array) -> Array:
    """The output's elements. Without a clamp they keep their low bits, which Vela's casts need."""
    dtype, function = dtype_of(op, "OFM"), op.choice("ACTIVATION", "activation_function")
    has_table = function not in ("RELU", "LUT_NONE")
    # A U55 adds no zero point to a 32-bit output, unless the sum is the index of a table.
    has_zero_point = op.npu.is_u85 or dtype.itemsize < 4 or has_table
    values = values + (as_element(op, "OFM", "OFM_ZERO_POINT") if has_zero_point else 0)
    clip_range = op.choice("ACTIVATION", "activation_clip_range")
    if clip_range != "NONE" and not (clip_range == "OFM_PRECISION" and dtype.itemsize > 2):
        lowest, highest = (as_element(op, "OFM", f"ACTIVATION_{end}") for end in ("MIN", "MAX"))
        # A wide output may be clamped to the range of uint16.
        if highest < lowest and dtype.itemsize > 2:
            highest = op["ACTIVATION_MAX"]
        values.clip(lowest, highest, out=values)
    if has_table:
        values = _looked_up(op, memory, function, values)
    elif op.npu.macs <= 64:
        # These have no RAM set aside for tables, and use it for any operation without one.
        memory.forget(INTERNAL)
    return values.astype(dtype)


def _looked_up(op: Operation, memory: Memory, function: str, values: Array) -> Array:
    if op.npu.is_u85:
        index_type, result_type = map(np.dtype, _TABLE_TYPES[function])
    else:
        result_type = dtype_of(op, "OFM")
        is_forced = op.choice("ACTIVATION", "activation_clip_range") == "FORCE_INT8"
        index_type = np.dtype("i1") if is_forced or result_type.itemsize > 2 else result_type
    interpolates = index_type.itemsize == 2
    size = _TABLES_SIZE if interpolates else 256 * result_type.itemsize
    if op.npu.is_u85:
        address = op.number("ACTIVATION", "table") * size
    else:
        slot = int(function.removeprefix("TABLE_"))
        address = op.npu.internal_ram_size - _TABLES_SIZE + slot * _U55_SLOT_SIZE
    table = memory.read_written(INTERNAL, address, size, "table's entries")
    index = values.astype(index_type).astype(np.int64) - np.iinfo(index_type).min
    if not interpolates:
        entries: Array = np.frombuffer(table, result_type)[index]
        return entries
    base, slope = np.frombuffer(table, "i2").astype(np.int64).reshape(-1, 2).T
    pair, fraction = np.divmod(index, 1 << _FRACTION_BITS)
    exact: Array = (base[pair] << _FRACTION_BITS) + slope[pair] * fraction
    if result_type.itemsize > 2:
        return exact
    return exact + (1 << _FRACTION_BITS - 1) >> _FRACTION_BITS
