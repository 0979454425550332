"""The order in which the weights of a convolution stand in their streams.

This follows the loops of `GetNext` in `ethos_u55_weight_encoder.cpp` and
`ethos_u85_weight_encoder.cpp`. Their inner loops are the axes of an array here, in the same order.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .feature_maps import dtype_of
from .memory import Array
from .stream import Npu, Operation
from .window import Pair, Window

# In the place of a tap or a weight, it marks a zero that only fills the stream up.
FILLER = -1
# A larger kernel is cut into sub-kernels that reach this far.
_SUB_KERNEL = 8
# A U85 deals the output channels out to its cores in groups of this many.
_INTERLEAVE = 4


@dataclass(frozen=True)
class Geometry:
    """All that the order depends on."""

    npu: Npu
    # Output channels, input channels, and the kernel's height and width.
    shape: tuple[int, int, int, int]
    # DEPTH_FIRST, PART_KERNEL_FIRST or DEPTHWISE.
    traversal: str
    stride: Pair
    dilation: Pair
    has_16_bit_input: bool
    block_depth: int
    micro_block_depth: int
    is_sparse: bool
    is_fast: bool

    @classmethod
    def of(cls, op: Operation) -> "Geometry":
        npu, window, is_depthwise = op.npu, Window.of(op), op.name == "DEPTHWISE"
        micro_block_depth, is_sparse, is_fast = 4 if npu.macs == 32 else 8, False, False
        if npu.is_u85:
            # No register holds this depth. It follows from `s_EthosU85Configs` in `ethos_u85.cpp`.
            area = math.prod(map(int, op.choice("ACC_FORMAT", "microblock")[1:].split("X")))
            micro_block_depth = npu.macs // 8 // area
            is_sparse = op.choice("WEIGHT_FORMAT", "weight_sparsity") == "SPARSE_2_4"
            is_fast = op.choice("WEIGHT_FORMAT", "weight_format") == "FWD"
        return cls(
            npu=npu,
            shape=(op.size("OFM_DEPTH"), 1 if is_depthwise else op.size("IFM_DEPTH"), *window.taps),
            traversal="DEPTHWISE" if is_depthwise else op.choice("KERNEL_STRIDE", "weight_order"),
            stride=window.stride,
            dilation=window.dilation,
            has_16_bit_input=dtype_of(op, "IFM").itemsize == 2,
            block_depth=op.size("OFM_BLK_DEPTH"),
            micro_block_depth=micro_block_depth,
            is_sparse=is_sparse,
            is_fast=is_fast,
        )


def stream_orders(geometry: Geometry) -> list[Array]:
    """For each stream, the positions that its weights have in a flat array of `geometry.shape`."""
    order_for = _u85_order if geometry.npu.is_u85 else _u55_order
    nothing = np.empty(0, np.int64)
    cores = range(geometry.npu.cores)
    orders = [np.concatenate([nothing, *order_for(geometry, core)]) for core in cores]
    if not geometry.is_fast:
        return orders
    # This format has one stream, in which the cores take turns.
    taps, inputs = _u85_tap_group(geometry), _u85_input_depths(geometry)[1]
    turn = taps * inputs * geometry.micro_block_depth // len(cores)
    return [np.stack([order.reshape(-1, turn) for order in orders], axis=1).ravel()]


def _u55_order(geometry: Geometry, core: int) -> Iterator[Array]:
    outputs, inputs, height, width = geometry.shape
    cores, micro_block = geometry.npu.cores, geometry.micro_block_depth
    is_depthwise = geometry.traversal == "DEPTHWISE"
    is_depth_first = geometry.traversal == "DEPTH_FIRST"
    input_block = 32 if is_depth_first and not geometry.has_16_bit_input else 16
    tap_group = 1 if is_depth_first else 2 if geometry.has_16_bit_input and not is_depthwise else 4
    sub_kernels = [
        _filled_up([y * width + x for y in rows for x in columns], tap_group)
        for rows in _cut(height, _SUB_KERNEL // geometry.dilation[0])
        for columns in _cut(width, _SUB_KERNEL // geometry.dilation[1])
    ]
    # Of two cores, the first has the even channels. Each has half of a block.
    own_outputs = len(range(core, outputs, cores))
    for block in _cut(own_outputs, max(1, len(range(core, geometry.block_depth, cores)))):
        for part in _cut(inputs, input_block):
            for taps in sub_kernels:
                outer_input, output, tap, inner_input, output_lane, input_lane = np.ix_(
                    [part.start] if is_depth_first else part[::8],
                    block[::micro_block],
                    taps,
                    range(0, input_block if is_depth_first else 1, 8),
                    range(micro_block),
                    range(1 if is_depthwise else 8),
                )
                channel = output + output_lane
                channel = np.where(channel < block.stop, channel * cores + core, outputs)
                yield _positions(geometry, channel, outer_input + inner_input + input_lane, tap)


def _u85_order(geometry: Geometry, core: int) -> Iterator[Array]:
    outputs, inputs, height, width = geometry.shape
    micro_block = geometry.micro_block_depth
    input_block, input_micro_block = _u85_input_depths(geometry)
    lanes = 1 if geometry.traversal == "DEPTHWISE" else 16 if geometry.is_sparse else 8
    own_lanes = [n for n in range(micro_block) if n // _INTERLEAVE % geometry.npu.cores == core]
    sub_kernels = [
        _u85_taps(geometry, rows, columns)
        for columns in _cut(width, _SUB_KERNEL // geometry.dilation[1])
        for rows in _cut(height, _SUB_KERNEL // geometry.dilation[0])
    ]
    for number, block in enumerate(_cut(outputs, geometry.block_depth)):
        # Every second block goes through the input channels backwards.
        for part in _cut(inputs, input_block)[:: -1 if number % 2 else 1]:
            for taps in sub_kernels:
                outer_input, output, tap, inner_input, output_lane, input_lane = np.ix_(
                    part[::input_micro_block],
                    block[::micro_block],
                    taps,
                    range(0, input_micro_block, lanes),
                    own_lanes,
                    range(lanes),
                )
                channel = output + output_lane
                channel = np.where(channel < block.stop, channel, outputs)
                yield _positions(geometry, channel, outer_input + inner_input + input_lane, tap)


def _u85_input_depths(geometry: Geometry) -> tuple[int, int]:
    """How many input channels a block has, and a micro-block. See `FindBlockConfig`."""
    is_sparse, is_wide = geometry.is_sparse, geometry.has_16_bit_input
    if geometry.traversal == "DEPTHWISE":
        return 1, 1
    if geometry.traversal == "PART_KERNEL_FIRST":
        return 16, 8 if is_wide and not is_sparse else 16
    if geometry.npu.macs <= 256 and geometry.micro_block_depth == 16 and not is_sparse:
        return 32, 32
    return (128, 128) if is_sparse and not is_wide else (64, 64)


def _u85_tap_group(geometry: Geometry) -> int:
    if geometry.traversal == "PART_KERNEL_FIRST":
        return 10 if geometry.has_16_bit_input or geometry.is_sparse else 5
    return 10 if geometry.traversal == "DEPTHWISE" else 1


def _u85_taps(geometry: Geometry, rows: range, columns: range) -> list[int]:
    """The taps go by their phase in the stride, and within a phase to and fro along the rows."""
    stride_y, stride_x = (1, 1) if geometry.traversal == "DEPTH_FIRST" else geometry.stride
    taps = [
        y * geometry.shape[3] + x
        for phase_y in range(stride_y)
        for phase_x in range(stride_x)
        for number, y in enumerate(rows[phase_y::stride_y])
        for x in columns[phase_x::stride_x][:: -1 if number % 2 else 1]
    ]
    size, gap, macs = _u85_tap_group(geometry), 0, geometry.npu.macs
    if geometry.traversal == "DEPTHWISE" and (geometry.has_16_bit_input or macs > 256):
        gap = 2 if macs <= 512 else 6
    groups = (taps[start : start + size] for start in range(0, len(taps), size))
    return [tap for group in groups for tap in _filled_up(group, size + gap)]


def _cut(length: int, step: int) -> list[range]:
    return [range(start, min(start + step, length)) for start in range(0, length, step)]


def _filled_up(taps: list[int], multiple: int) -> list[int]:
    return taps + [FILLER] * (-len(taps) % multiple)


def _positions(geometry: Geometry, output: Array, input_: Array, tap: Array) -> Array:
    outputs, inputs, height, width = geometry.shape
    is_real = (output < outputs) & (input_ < inputs) & (tap != FILLER)
    return np.where(is_real, (output * inputs + input_) * (height * width) + tap, FILLER).ravel()
