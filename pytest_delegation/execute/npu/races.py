"""Find the races in a stream, which running its operations one after another cannot show.

The NPU computes while its DMA copies, and begins an operation before the last has ended. It works
in jobs: one for each block of the output and slice of the input's depth, with the depth innermost,
and then the width. See `CalcBlockDep` and `GenerateWaits` in the `*_register_cs_generator.cpp`.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, product
from operator import gt
from typing import NamedTuple

import numpy as np

from .errors import ProgramFault
from .feature_maps import Box, addresses, dtype_of, output_axes, output_shape
from .limits import block_of
from .memory import Array, Block, Footprint, Memory
from .stream import KERNELS, Npu, Operation
from .window import Window

_MOST_KERNELS = 2
_MOST_TRANSFERS = {"u55": 1, "u65": 2, "u85": 4}


class Done(NamedTuple):
    op: Operation
    footprint: Footprint


class Pipeline:
    """It is shown each operation after that has run, and knows which may still be under way."""

    def __init__(self, npu: Npu, memory: Memory) -> None:
        self._memory = memory
        # A U85's chain of operations counts as one kernel.
        self._kernels: deque[list[Done]] = deque(maxlen=_MOST_KERNELS)
        self._transfers: deque[Done] = deque(maxlen=_MOST_TRANSFERS[npu.product])
        self._is_in_a_chain = False

    def races(self, op: Operation, footprint: Footprint) -> Iterator[ProgramFault]:
        done = Done(op, footprint)
        if op.name in ("KERNEL_WAIT", "DMA_WAIT"):
            under_way = self._kernels if op.name == "KERNEL_WAIT" else self._transfers
            while len(under_way) > op[op.name]:
                under_way.popleft()
        elif op.name == "DMA_START":
            kernels = (each for chain in self._kernels for each in chain)
            yield from self._missing_waits(done, kernels, "KERNEL_WAIT")
            self._transfers.append(done)
        elif op.name in KERNELS:
            yield from self._missing_waits(done, self._transfers, "DMA_WAIT")
            if not self._is_in_a_chain:
                self._kernels.append([])
            self._kernels[-1].append(done)
            self._is_in_a_chain = op.npu.is_u85 and (
                op.choice("OFM_PRECISION", "activation_storage") == "CHAINED"
            )
            if len(self._kernels) > 1:
                yield from self._early_start(self._kernels[-2][-1], self._kernels[-1])
            yield from self._overwritten_input(done)

    def _missing_waits(self, new: Done, old: Iterable[Done], wait: str) -> Iterator[ProgramFault]:
        reads, writes = new.footprint.reads, new.footprint.writes
        for op, earlier in old:
            if self._meet([*reads, *writes], earlier.writes) or self._meet(writes, earlier.reads):
                yield ProgramFault(
                    f"lacks a {wait}: the {op.name} command at {op.offset:#x} may still be using "
                    "the same memory"
                )

    def _early_start(self, last: Done, chain: Sequence[Done]) -> Iterator[ProgramFault]:
        """A kernel's job number `i` may run beside the last `BLOCKDEP - i` jobs before it."""
        op, footprint = chain[-1]
        overlap = op["BLOCKDEP"]
        if not overlap or "OFM" not in last.footprint.shapes:
            return
        if _transposes_by_strides(last.op) or not self._meet(
            footprint.reads, last.footprint.writes
        ):
            return
        unwritten = _Marks(self._memory.size_of(region := last.op["OFM_REGION"]))
        for from_the_end, box in enumerate(islice(_blocks(last.op, backwards=True), overlap)):
            unwritten.mark(_written_in(last, box), overlap - from_the_end)
        for number, (box, depth) in enumerate(islice(_jobs(chain[0]), overlap)):
            # The later operations of a chain read once the first has a whole block.
            if len(chain) == 1 or depth == box[2] or depth.stop == chain[0].op.size("IFM_DEPTH"):
                read = _read_in(chain[-1], box, depth, region)
                if any(unwritten.highest(each) > number for each in read):
                    yield ProgramFault(
                        f"has a BLOCKDEP of {overlap}, so it may read its input before the "
                        f"{last.op.name} command at {last.op.offset:#x} has written it"
                    )
                    return

    def _overwritten_input(self, done: Done) -> Iterator[ProgramFault]:
        op, footprint = done
        # In place, an elementwise operation reads each value just before it writes it.
        is_elementwise = op.name == "ELEMENTWISE" and output_axes(op) == (0, 1, 2)
        reads = [x for x in footprint.reads if not (is_elementwise and x in footprint.writes)]
        if "OFM" not in footprint.shapes or not self._meet(reads, footprint.writes):
            return
        written = _Marks(self._memory.size_of(region := op["OFM_REGION"]))
        for box in _blocks(op):
            depth = box[2] if _depth_of_job(op) is None else range(op.size("IFM_DEPTH"))
            if any(written.highest(each) for each in _read_in(done, box, depth, region)):
                yield ProgramFault("overwrites its own input while it still needs it")
                return
            written.mark(_written_in(done, box), 1)

    def _meet(self, some: Iterable[Block], others: Iterable[Block]) -> bool:
        return any(self._memory.overlap(*pair) for pair in product(some, others))


class _Marks:
    """A small number for each byte of a region. NumPy's zeros cost nothing until they are used."""

    def __init__(self, size: int) -> None:
        self._marks = np.zeros(size, np.uint8)

    def mark(self, places: Array, number: int) -> None:
        self._marks[places] = np.maximum(self._marks[places], number)

    def highest(self, places: Array) -> int:
        return int(self._marks[places].max(initial=0))


def _transposes_by_strides(op: Operation) -> bool:
    """After a U55's transpose with a fused activation, Vela allows an overlap that looks unsafe.

    Common models have that, and nothing shows that the hardware gets them wrong.
    """
    return not op.npu.is_u85 and 0 < op.stride("OFM_STRIDE_Y") < op.stride("OFM_STRIDE_X")


def _blocks(op: Operation, *, backwards: bool = False) -> Iterator[Box]:
    axes = [
        [range(at, min(at + step, size)) for at in range(0, size, step)][:: -1 if backwards else 1]
        for size, step in zip(output_shape(op), block_of(op), strict=True)
    ]
    return product(axes[0], axes[1], axes[2])


def _depth_of_job(op: Operation) -> int | None:
    """None if an output channel needs only the same channel of the input.

    No register has it. A U85's can be larger, and taking too little only misses a race.
    """
    if op.name != "CONV" and not (op.name == "POOL" and op.choice("POOL", "mode") == "REDUCE_SUM"):
        return None
    is_narrow = op.choice("KERNEL_STRIDE", "weight_order") == "PART_KERNEL_FIRST"
    depth = 32 if op.npu.is_u85 else 32 // dtype_of(op, "IFM").itemsize
    return min(16, depth) if is_narrow else depth


def _jobs(done: Done) -> Iterator[tuple[Box, range]]:
    """Each job's block of the output, and its channels of the input."""
    step, depth = _depth_of_job(done.op), done.op.size("IFM_DEPTH")
    # Where the stride skips input, Vela counts on later blocks to lie nearer than they do. ResNets
    # have that, and nothing shows that the hardware gets them wrong. So only the first is judged.
    window = Window.of(done.op)
    skips = done.op.name != "ELEMENTWISE" and any(map(gt, window.stride, window.extent))
    for box in islice(_blocks(done.op), 1 if skips else None):
        if step is None:
            yield box, box[2]
        else:
            yield from ((box, range(at, min(at + step, depth))) for at in range(0, depth, step))


def _written_in(done: Done, box: Box) -> Array:
    op, shape = done.op, output_shape(done.op)
    ranges = list(box)
    if op.npu.is_u85 and (name := op.choice("OFM_PRECISION", "activation_reverse")) != "NONE":
        axis = "HWC".index(name)
        ranges[axis] = range(shape[axis] - box[axis].stop, shape[axis] - box[axis].start)
    rows, columns, channels = (ranges[axis] for axis in output_axes(op))
    return addresses(op, "OFM", (rows, columns, channels))


def _read_in(done: Done, box: Box, depth: range, region: int) -> Iterator[Array]:
    """The bytes of the region that a job reads. A resize and a matrix's weights are left out."""
    op = done.op
    for name, shape in done.footprint.shapes.items():
        if name == "OFM" or op[f"{name}_REGION"] != region or op.name == "RESIZE":
            continue
        if op.name == "ELEMENTWISE":
            rows, columns, channels = (
                range(1) if size == 1 else own for size, own in zip(shape, box, strict=True)
            )
            yield addresses(op, name, (rows, columns, channels))
        elif name == "IFM":
            yield addresses(op, name, (*_under_window(op, box, shape), depth))


def _under_window(op: Operation, box: Box, shape: Sequence[int]) -> tuple[range, range]:
    window, scale = Window.of(op), 1 if op.choice("IFM_UPSCALE", "mode") == "NONE" else 2

    def along(axis: int) -> range:
        stride, before = window.stride[axis], window.padding[axis][0]
        start = box[axis].start * stride - before
        stop = (box[axis].stop - 1) * stride + window.extent[axis] - before
        return range(max(0, start // scale), min(shape[axis], math.ceil(stop / scale)))

    return along(0), along(1)
