"""The regions that commands read and write, and which of their bytes have been written."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .errors import ProgramFault, Symptom

Array = np.ndarray[Any, Any]

# The numbers of `compiler/raw_writer.cpp`. ExecuTorch adds the state.
WEIGHTS, SCRATCH, FAST_SCRATCH, INPUTS, OUTPUTS, STATE = range(6)
# The NPU's own RAM has no number in the commands.
INTERNAL = -1
_NAMES = {
    WEIGHTS: "weights",
    SCRATCH: "scratch memory",
    FAST_SCRATCH: "fast scratch memory",
    INPUTS: "inputs",
    OUTPUTS: "outputs",
    STATE: "state",
    INTERNAL: "NPU's internal RAM",
}
BYTE = np.dtype(np.uint8)


class Block(NamedTuple):
    """Elements in a region. Strides are in bytes, and may be negative or zero."""

    region: int
    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of_bytes(cls, region: int, address: int, length: int) -> "Block":
        return cls(region, address, BYTE, (length,), (1,))


@dataclass
class Footprint:
    """The memory that one operation has touched."""

    reads: list[Block] = field(default_factory=list)
    writes: list[Block] = field(default_factory=list)
    # Of IFM, IFM2 and OFM, those that lie in memory, with the shapes that they have there.
    shapes: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    # The weights, scales and tables among the reads, each with what a message calls it.
    streams: list[tuple[str, Block]] = field(default_factory=list)


class Memory:
    """What nothing has written reads as noise, and with `inverts_noise` as its inverse.

    Sound programs read such bytes too, as when they multiply them by zero. So only two runs with
    different outputs show a fault.
    """

    def __init__(self, sizes: Mapping[int, int], *, inverts_noise: bool) -> None:
        self.noisy_reads = 0
        # The interpreter replaces it before each operation.
        self.footprint = Footprint()
        # The U85 hands results from one operation to the next in buffers, which have numbers.
        self.chained: dict[int, Array] = {}
        self._data = {region: np.zeros(size, BYTE) for region, size in sizes.items()}
        # A byte is 0xFF here once it is written, so that a wider element is all ones.
        self._written = {region: np.zeros(size, BYTE) for region, size in sizes.items()}
        self._inverts_noise = inverts_noise

    def load(self, region: int, address: int, content: bytes) -> None:
        """Put it there as the runtime does, which may fill the weights too."""
        data, written = self._views(Block.of_bytes(region, address, len(content)), "puts data")
        data[...], written[...] = np.frombuffer(content, BYTE), -1

    def read(self, block: Block) -> Array:
        data, written = self._views(block, "reads")
        self.footprint.reads.append(block)
        if (is_written := written == -1).all():
            return data
        self.noisy_reads += 1
        random = np.random.default_rng(self.noisy_reads).bytes(data.nbytes)
        noise = np.frombuffer(random, block.dtype).reshape(block.shape)
        return np.where(is_written, data, ~noise if self._inverts_noise else noise)

    def read_written(self, region: int, address: int, length: int, what: str) -> bytes:
        """For weights, scales and tables, which are of no use unless they are whole."""
        block = Block.of_bytes(region, address, length)
        data, written = self._views(block, f"reads its {what}")
        self.footprint.reads.append(block)
        self.footprint.streams.append((what, block))
        if not written.all():
            raise ProgramFault(f"reads its {what} from where nothing has put them")
        return data.tobytes()

    def write(self, block: Block, values: Array) -> None:
        data, written = self._writable_views(block)
        data[...], written[...] = values, -1

    def copy(self, source: Block, destination: Block) -> None:
        """Bytes that were never written stay so in their new place."""
        data, written = self._writable_views(destination)
        data[...], written[...] = self._views(source, "reads")
        self.footprint.reads.append(source)

    def forget(self, region: int) -> None:
        self._written[region][...] = 0
        self.footprint.writes.append(Block.of_bytes(region, 0, self.size_of(region)))

    def size_of(self, region: int) -> int:
        return len(self._data[region])

    def overlap(self, one: Block, other: Block) -> bool:
        """Whether they have a byte in common. Two that only interleave have none."""
        if one.region != other.region:
            return False
        return bool(np.shares_memory(self._views(one, "")[0], self._views(other, "")[0]))

    def _writable_views(self, block: Block) -> tuple[Array, Array]:
        if block.region == WEIGHTS:
            raise ProgramFault("writes into the weights, which are read-only")
        self.footprint.writes.append(block)
        return self._views(block, "writes", "write_outside")

    def _views(
        self, block: Block, verb: str, symptom: Symptom | None = None
    ) -> tuple[Array, Array]:
        region, address, dtype, shape, strides = block
        if region not in self._data:
            raise ProgramFault(f"{verb} in region {region}, which the runtime does not supply")
        if 0 in shape:
            return np.empty(shape, dtype), np.empty(shape, f"i{dtype.itemsize}")
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        first = address + sum(reach for reach in reaches if reach < 0)
        end = address + sum(reach for reach in reaches if reach > 0) + dtype.itemsize
        size = len(self._data[region])
        if first < 0 or end > size:
            raise ProgramFault(
                f"{verb} outside the {_NAMES[region]}: at bytes {first:,} to {end:,}, of {size:,}",
                symptom,
            )
        return (
            np.ndarray(shape, dtype, self._data[region], address, strides),
            np.ndarray(shape, f"i{dtype.itemsize}", self._written[region], address, strides),
        )
