"""Decode the weights of a convolution."""

import math

import numpy as np

from .errors import ProgramFault
from .memory import Array, Memory
from .stream import Operation, signed
from .weight_order import Geometry, stream_orders

_FAST_HEADER_SIZE = 32


class Weights:
    """It decodes each stream once. Addresses would not tell, as Vela reuses its buffers."""

    def __init__(self) -> None:
        self._decoded: dict[tuple[Geometry, tuple[bytes, ...]], Array] = {}

    @property
    def decoded(self) -> list[Array]:
        return list(self._decoded.values())

    def of(self, op: Operation, memory: Memory) -> Array:
        """By output channel, input channel, row and column. A damaged stream ends the process."""
        geometry = Geometry.of(op)
        cores = range(1 if geometry.is_fast else op.npu.cores)
        key = geometry, tuple(_stream(op, memory, f"WEIGHT{core or ''}") for core in cores)
        if key not in self._decoded:
            self._decoded[key] = _decoded(*key)
        return self._decoded[key]


def _stream(op: Operation, memory: Memory, name: str) -> bytes:
    # A core without channels has no stream, and an earlier operation's address.
    if not (length := op.number(f"{name}_LENGTH", "length")):
        return b""
    return memory.read_written(op["WEIGHT_REGION"], op.address(f"{name}_BASE"), length, "weights")


def _decoded(geometry: Geometry, streams: tuple[bytes, ...]) -> Array:
    decode = _from_fast_format if geometry.is_fast else _from_standard_format
    values = [decode(stream) if stream else np.empty(0) for stream in streams]
    too_few = ProgramFault("has fewer weights than its kernel needs")
    if sum(map(len, values)) < math.prod(geometry.shape):
        raise too_few
    # The fillers land in one more element at the end.
    flat = np.zeros(math.prod(geometry.shape) + 1, np.int16)
    for order, decoded in zip(stream_orders(geometry), values, strict=True):
        if len(decoded) < len(order):
            raise too_few
        flat[order] = decoded[: len(order)]
    return flat[:-1].reshape(geometry.shape)


def _from_standard_format(stream: bytes) -> Array:
    # Reading a payload imports this file too, and has to work without Vela.
    from ethosu import mlw_codec

    values = mlw_codec.decode(bytearray(stream))
    return np.fromiter(values, np.int16, len(values))


def _from_fast_format(stream: bytes) -> Array:
    """Vela has no decoder for it. See `dependencies/mlw_codec/source/mlw_encode_fwd.cpp`."""
    header = int.from_bytes(stream[:_FAST_HEADER_SIZE], "little")
    body = np.frombuffer(stream[_FAST_HEADER_SIZE:], np.uint8)
    is_raw, has_small_table = header & 1, header & 2
    if is_raw:
        return body.view(np.int8).astype(np.int16) - signed(header >> 104, 8)
    # An entry of the table has its sign in the lowest of nine bits.
    entries = [header >> 112 + 9 * n & 0x1FF for n in range(16)]
    table = np.array([-(entry >> 1) if entry & 1 else entry >> 1 for entry in entries], np.int16)
    bits = 2 if has_small_table else 4
    indices = body[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    return table.take(indices.ravel())
