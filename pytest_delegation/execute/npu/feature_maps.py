"""Read the inputs of an operation, IFM and IFM2, and write its output, OFM.

Each is an array of height, width and depth. `GetTiles` and `AddressForCoordinate`, in both
`*_register_cs_generator.cpp`, lay them out.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .errors import ProgramFault
from .memory import Array, Block, Memory
from .stream import Operation, signed

Shape = tuple[int, int, int]
# Some rows, columns and channels of a feature map.
Box = tuple[range, range, range]

_BRICK = 16
# No NPU has the memory for more. It keeps a damaged size from using up the host's.
_MOST_ELEMENTS = 2**28


def output_shape(op: Operation) -> Shape:
    """Its shape before a U85 transposes it."""
    shape = op.size("OFM_HEIGHT"), op.size("OFM_WIDTH"), op.size("OFM_DEPTH")
    if math.prod(shape) > _MOST_ELEMENTS:
        raise ProgramFault(f"has an output of shape {shape}")
    return shape


def dtype_of(op: Operation, name: str) -> np.dtype[Any]:
    is_signed = op.choice(f"{name}_PRECISION", "activation_type") == "SIGNED"
    size = 1 << op.number(f"{name}_PRECISION", "activation_precision")
    return np.dtype(f"{'i' if is_signed else 'u'}{size}")


def as_element(op: Operation, name: str, register: str) -> int:
    """A zero point, a clamp or a scalar. It has 16 bits, and a sign if that feature map has one."""
    return signed(op[register], 16) if dtype_of(op, name).kind == "i" else op[register]


def read_input(op: Operation, memory: Memory, name: str, shape: Shape) -> Array:
    """The values of IFM or IFM2, less their zero point."""
    if _storage(op, name) == "CHAINED":
        chained = memory.chained.get(op[f"{name}_REGION"])
        if chained is None or chained.shape != shape:
            raise ProgramFault("reads a chaining buffer that does not hold its input")
        values = chained.astype(np.int64)
    else:
        parts = [(index, memory.read(block)) for index, block in blocks_of(op, name, shape)]
        memory.footprint.shapes[name] = shape
        values = np.empty(shape, np.int64)
        for index, part in parts:
            values[index] = part.reshape(*part.shape[:2], -1)
    if zero_point := as_element(op, name, f"{name}_ZERO_POINT"):
        values -= zero_point
    return values


def write_output(op: Operation, memory: Memory, values: Array) -> None:
    storage = _storage(op, "OFM")
    if storage == "CHAINED":
        memory.chained[op["OFM_REGION"]] = values
    elif storage != "NONE":
        values = _rearranged(op, values) if op.npu.is_u85 else values
        memory.footprint.shapes["OFM"] = values.shape
        for index, block in blocks_of(op, "OFM", values.shape):
            memory.write(block, values[index].reshape(block.shape))


def _storage(op: Operation, name: str) -> str:
    return op.choice(f"{name}_PRECISION", "activation_storage") if op.npu.is_u85 else "TILE2X2"


def _rearranged(op: Operation, values: Array) -> Array:
    """A U55 does both with its strides."""
    if (reverse := op.choice("OFM_PRECISION", "activation_reverse")) != "NONE":
        values = np.flip(values, "HWC".index(reverse))
    return values.transpose(output_axes(op))


def output_axes(op: Operation) -> tuple[int, ...]:
    """The axes of the computed output, in the order in which they lie in memory."""
    order = op.choice("OFM_PRECISION", "activation_transpose") if op.npu.is_u85 else "HWC"
    return tuple(map("HWC".index, order))


def is_bricks(op: Operation, name: str) -> bool:
    return op.choice(f"{name}_PRECISION", "activation_format") == "NHCWB16"


def addresses(op: Operation, name: str, box: Box) -> Array:
    """The address of each byte of the box."""
    found = [np.empty(0, np.int64)]
    for (rows, columns, *channels), block in blocks_of(
        op, name, (box[0].stop, box[1].stop, box[2].stop)
    ):
        part = (rows, columns, channels[0] if channels else slice(0, box[2].stop))
        y, x, c = (
            np.arange(max(wanted.start, own.start), own.stop) - own.start
            for wanted, own in zip(box, part, strict=True)
        )
        step_y, step_x, *step_c = block.strides
        c = c // _BRICK * step_c[0] + c % _BRICK * step_c[1] if channels else c * step_c[0]
        offsets = np.ix_(y * step_y, x * step_x, c, np.arange(block.dtype.itemsize))
        found.append(np.ravel(block.address + sum(offsets)))
    return np.concatenate(found)


def blocks_of(op: Operation, name: str, shape: Shape) -> Iterator[tuple[tuple[slice, ...], Block]]:
    """The parts of a feature map that have constant strides, each with its place in the whole."""
    dtype, region, depth = dtype_of(op, name), op[f"{name}_REGION"], shape[2]
    stride_y, stride_x, stride_c = (op.stride(f"{name}_STRIDE_{axis}") for axis in "YXC")
    for rows, columns, base in _tiles(op, name, shape):
        area = rows.stop - rows.start, columns.stop - columns.start
        if not is_bricks(op, name):
            strides = (stride_y, stride_x, dtype.itemsize)
            yield (rows, columns), Block(region, base, dtype, (*area, depth), strides)
            continue
        # A brick holds 16 channels of a whole row. The last one may be partly empty.
        brick_strides = (stride_y, _BRICK * dtype.itemsize, stride_c, dtype.itemsize)
        full, rest = divmod(depth, _BRICK)
        if full:
            block = Block(region, base, dtype, (*area, full, _BRICK), brick_strides)
            yield (rows, columns, slice(0, depth - rest)), block
        if rest:
            block = Block(region, base + full * stride_c, dtype, (*area, 1, rest), brick_strides)
            yield (rows, columns, slice(depth - rest, depth)), block


def _tiles(op: Operation, name: str, shape: Shape) -> Iterator[tuple[slice, slice, int]]:
    """Tiles 0 and 2 are the left ones. Vela wraps a rolling buffer from the first to the second."""
    height, width, _ = shape
    left = min(width, op.size(f"{name}_WIDTH0"))
    for side, columns in enumerate([slice(0, left), slice(left, width)]):
        upper = min(height, op.size(f"{name}_HEIGHT{side}"))
        for tile, rows in [(side, slice(0, upper)), (side + 2, slice(upper, height))]:
            if rows.start < rows.stop and columns.start < columns.stop:
                yield rows, columns, op.address(f"{name}_BASE{tile}")
