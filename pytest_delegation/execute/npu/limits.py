"""Settings of one operation that mean the right thing, and that the hardware gets wrong.

Vela's `ethos_u55.cpp` and `ethos_u85.cpp` have the sizes, `vela/register_command_stream_util.py`
has the alignments, and Vela's fixes in release 5.1.0 show the two rules of the U85's registers.
"""

import math
from collections.abc import Iterator

from .errors import ProgramFault
from .feature_maps import blocks_of, is_bricks, output_axes
from .memory import INTERNAL, Array, Footprint
from .stream import KERNELS, Operation

_ALIGNMENT = 16
_BANK = 1024
# By the MACs of a U55 or U65: the height, width and depth of which a block is a multiple.
_MICROBLOCKS = {32: (1, 1, 4), 64: (1, 1, 8), 128: (1, 2, 8), 256: (2, 2, 8), 512: (2, 2, 8)}


def broken_limits(op: Operation, footprint: Footprint) -> Iterator[ProgramFault]:
    if op.name == "DMA_START":
        yield from _of_transfer(op, footprint)
        return
    if op.name not in KERNELS:
        return
    if op.npu.is_u85 and _sums_channels(op) and _accumulator_bits(op) == 48:
        text = "sums channels in 48-bit accumulators, with which a U85 gives zeros"
        yield ProgramFault(text, "wide_reduce_sum")
    yield from _misaligned(op, footprint)
    yield from _of_block(op)


def overflow(op: Operation, sums: Array) -> ProgramFault | None:
    """Unlike the other limits, this one depends on the input."""
    if op.name == "POOL" and op.choice("POOL", "mode") not in ("AVERAGE", "REDUCE_SUM", "SUM"):
        return None
    bits = _accumulator_bits(op)
    if -(2 ** (bits - 1)) <= sums.min() and sums.max() < 2 ** (bits - 1):
        return None
    return ProgramFault(f"has a sum that overflows its {bits}-bit accumulator")


def block_of(op: Operation) -> tuple[int, int, int]:
    """The part of the output that the NPU computes at a time."""
    return op.size("OFM_BLK_HEIGHT"), op.size("OFM_BLK_WIDTH"), op.size("OFM_BLK_DEPTH")


def _sums_channels(op: Operation) -> bool:
    return op.name == "POOL" and op.choice("POOL", "mode") == "REDUCE_SUM"


def _accumulator_bits(op: Operation) -> int:
    return int(op.choice("ACC_FORMAT", "acc_format")[1:])


def _of_transfer(op: Operation, footprint: Footprint) -> Iterator[ProgramFault]:
    sides = ("DMA0_SRC_REGION", "DMA0_DST_REGION")
    if op.npu.is_u85:
        is_indexed = any(op.number(side, "idx_mode") for side in sides)
        is_one_row = all(op.choice(side, "stride_mode") == "D1" for side in sides)
        if is_indexed and is_one_row and op["DMA0_SIZE0"] != 1:
            text = f"copies one row by its index, with DMA0_SIZE0 at {op['DMA0_SIZE0']} and not 1"
            yield ProgramFault(text, "indexed_row")
    # Vela's legacy core aligns every copy of a U55, but upstream's FVP tests pass without that.
    for block in footprint.writes:
        if block.region == INTERNAL and (block.address | block.shape[-1]) % _ALIGNMENT:
            yield ProgramFault("fills its RAM at an address or length that is no multiple of 16")


def _misaligned(op: Operation, footprint: Footprint) -> Iterator[ProgramFault]:
    for name, shape in footprint.shapes.items():
        for _, block in blocks_of(op, name, shape):
            multiple = _ALIGNMENT if is_bricks(op, name) else block.dtype.itemsize
            # The last stride is that of an element, and one of a single row is never used.
            strides = zip(block.strides[:-1], block.shape, strict=False)
            if any(n % multiple for n in (block.address, *(s for s, size in strides if size > 1))):
                text = f"has an address or stride of its {name} that is no multiple of {multiple}"
                yield ProgramFault(text)
    for what, block in footprint.streams:
        if block.address % _ALIGNMENT or (what == "weights" and block.shape[0] % _ALIGNMENT):
            yield ProgramFault(f"has an address or length of its {what} that is no multiple of 16")


def _of_block(op: Operation) -> Iterator[ProgramFault]:
    block, npu = block_of(op), op.npu
    has_accumulators = op.name != "ELEMENTWISE"
    described = f"has a block of {' x '.join(map(str, block))}"
    largest = (128, 128, 1024) if npu.is_u85 else (32, 64, 128)
    if any(block[axis] > most for axis, most in zip(output_axes(op), largest, strict=True)):
        yield ProgramFault(f"{described}, which is larger than an {npu.name} takes")
    if npu.is_u85:
        height, width = map(int, op.choice("ACC_FORMAT", "microblock")[1:].split("X"))
        microblock = (1, 1, 8) if op.name == "RESIZE" else (height, width, 8)
        # A 48-bit accumulator takes eight bytes.
        size = math.prod(block) * (4 if _accumulator_bits(op) == 32 else 8)
        fits = size <= 64 * npu.macs
    else:
        microblock = _MICROBLOCKS[npu.macs]
        # The RAM holds two blocks of accumulators, after the inputs.
        rows = 1 if op.size("OFM_HEIGHT") == 1 else block[0]
        size = rows * math.prod(block[1:]) * _accumulator_bits(op) // 8
        end = op["AB_START"] + 2 * math.ceil(size / _BANK)
        fits = op["IFM_IB_END"] <= op["AB_START"] and end * _BANK <= npu.internal_ram_size
    if any(size % unit for size, unit in zip(block, microblock, strict=True)):
        yield ProgramFault(f"{described}, which is no multiple of its microblock")
    if has_accumulators and not fits:
        yield ProgramFault(f"{described}, whose buffers do not fit the NPU's RAM")
