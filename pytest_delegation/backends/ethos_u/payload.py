"""What a delegate's payload states. `arm_vela.py` in ExecuTorch writes the format."""

import struct
from dataclasses import dataclass

from ...records.errors import DamagedProgram

# A block's name, its length, and whether its data is stored outside the `.pte`.
_HEADER = struct.Struct("<16sI?11x")
_ALIGNMENT = 16
_NEEDED_BLOCKS = {b"cmd_data", b"weight_data", b"scratch_size", b"inputs", b"outputs"}
# After a count, each entry has six dims, the size of an element, an offset and a region.
_COUNT_SIZE = 4
_ENTRY = struct.Struct("<9i")


@dataclass(frozen=True)
class Sizes:
    scratch: int
    state: int
    # None if they are stored outside the `.pte`.
    weights: int | None


@dataclass(frozen=True)
class TableEntry:
    """An input or output, as the NPU's commands take or give it."""

    shape: tuple[int, ...]
    element_size: int
    region: int


def read_sizes(payload: bytes) -> Sizes:
    blocks = _read_blocks(payload)
    weights = blocks[b"weight_data"]
    return Sizes(
        scratch=int.from_bytes(blocks[b"scratch_size"] or b"", "little"),
        state=int.from_bytes(blocks.get(b"persistent_size") or b"", "little"),
        # Where there are no weights, Vela writes a single byte.
        weights=None if weights is None else len(weights) * (len(weights) > 1),
    )


def read_tables(payload: bytes) -> tuple[list[TableEntry], list[TableEntry]]:
    """Those of the inputs and of the outputs."""
    blocks = _read_blocks(payload)
    return _table(blocks[b"inputs"] or b""), _table(blocks[b"outputs"] or b"")


def _table(block: bytes) -> list[TableEntry]:
    size = int.from_bytes(block[:_COUNT_SIZE], "little") * _ENTRY.size
    if len(block) < _COUNT_SIZE + size:
        raise DamagedProgram("a table of an Ethos-U delegate is shorter than it says")
    return [
        TableEntry(tuple(shape), element_size, region)
        for *shape, element_size, _, region in _ENTRY.iter_unpack(block[_COUNT_SIZE:][:size])
    ]


def _read_blocks(payload: bytes) -> dict[bytes, bytes | None]:
    blocks: dict[bytes, bytes | None] = {}
    position = 0
    while b"vela_end_stream" not in blocks:
        if position + _HEADER.size > len(payload):
            raise DamagedProgram("the payload of an Ethos-U delegate ends too soon")
        name, length, is_external = _HEADER.unpack_from(payload, position)
        position += _HEADER.size
        blocks[name.rstrip(b"\0")] = None if is_external else payload[position : position + length]
        position += length + -length % _ALIGNMENT
    if not blocks.keys() >= _NEEDED_BLOCKS:
        raise DamagedProgram("the payload of an Ethos-U delegate lacks a block")
    return blocks
