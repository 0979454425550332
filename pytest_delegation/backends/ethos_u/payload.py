"""The sizes that a delegate's payload states. `arm_vela.py` in ExecuTorch writes the format."""

import struct
from dataclasses import dataclass

# A block's name, its length, and whether its data is stored outside the `.pte`.
_HEADER = struct.Struct("<16sI?11x")
_ALIGNMENT = 16


@dataclass(frozen=True)
class Sizes:
    scratch: int
    state: int
    # None if they are stored outside the `.pte`.
    weights: int | None


def read_sizes(payload: bytes) -> Sizes:
    blocks: dict[bytes, bytes | None] = {}
    position = 0
    while b"vela_end_stream" not in blocks:
        name, length, is_external = _HEADER.unpack_from(payload, position)
        position += _HEADER.size
        blocks[name.rstrip(b"\0")] = None if is_external else payload[position : position + length]
        position += length + -length % _ALIGNMENT
    weights = blocks[b"weight_data"]
    return Sizes(
        scratch=int.from_bytes(blocks[b"scratch_size"] or b"", "little"),
        state=int.from_bytes(blocks.get(b"persistent_size") or b"", "little"),
        # Where there are no weights, Vela writes a single byte.
        weights=None if weights is None else len(weights) * (len(weights) > 1),
    )
