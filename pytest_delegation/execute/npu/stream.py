"""Read a command stream into its operations, each with the registers as they stand when it starts.

`tflite/custom_operator_ethosu.hpp` writes the two containers, COP1 and COP2.
"""

import struct
from dataclasses import dataclass

from .errors import CannotRun, ProgramFault
from .registers import LONG, U55, U85, Interface

_PRODUCTS = ("u55", "u65", "u85")
_MACS = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}
# The operations that compute something.
KERNELS = ("CONV", "DEPTHWISE", "POOL", "ELEMENTWISE", "RESIZE")
# The tags of COP1's entries.
_CONFIG, _COMMANDS, _PADDING = 1, 2, 5


@dataclass(frozen=True)
class Npu:
    product: str
    macs: int

    @property
    def name(self) -> str:
        return f"ethos-{self.product}-{self.macs}"

    @property
    def is_u85(self) -> bool:
        return self.product == "u85"

    @property
    def interface(self) -> Interface:
        return U85 if self.is_u85 else U55

    @property
    def cores(self) -> int:
        """Each has a stream of weights of its own."""
        return min(4, max(1, self.macs // 256))

    @property
    def internal_ram_size(self) -> int:
        """Of a U85's RAM, commands reach only the part for tables."""
        return 1024 * (2 if self.is_u85 else {32: 16, 64: 16, 128: 24}.get(self.macs, 48))


@dataclass(frozen=True)
class Operation:
    npu: Npu
    # In bytes from the first command, as in Vela's listing.
    offset: int
    name: str
    # Vela leaves out a write that would change nothing, so most hold values for earlier operations.
    # The operation's own parameter is among them, under the operation's name.
    registers: dict[str, int]

    def __getitem__(self, register: str) -> int:
        return self.registers.get(register, 0)

    def size(self, name: str) -> int:
        """Sizes are stored less one."""
        return self[f"{name}_M1"] + 1

    def address(self, register: str) -> int:
        value = self[register]
        return (value & 0xFF) << 32 | value >> 16

    def stride(self, register: str) -> int:
        return signed(self.address(register), 40)

    def number(self, register: str, field: str) -> int:
        first_bit, bits, *_ = self.npu.interface.fields[register][field]
        return self[register] >> first_bit & (1 << bits) - 1

    def choice(self, register: str, field: str) -> str:
        """The name of a field's value."""
        value = self.number(register, field)
        *_, names, unimplemented = self.npu.interface.fields[register][field]
        if names and value in names:
            return names[value]
        if unimplemented and value in unimplemented:
            raise CannotRun(f"the value {unimplemented[value]} for {field} in {register}")
        raise ProgramFault(f"has the value {value} for {field} in {register}, which is invalid")


@dataclass(frozen=True)
class Stream:
    npu: Npu
    operations: list[Operation]
    # Only COP2 states it.
    fast_scratch_size: int | None


def signed(value: int, bits: int) -> int:
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def read_stream(data: bytes) -> Stream:
    npu, commands, fast_scratch_size = unwrapped(data)
    return Stream(npu, _operations(npu, commands), fast_scratch_size)


def unwrapped(data: bytes) -> tuple[Npu, bytes, int | None]:
    """What the driver reads: the NPU that the stream is for, its commands, and its fast scratch."""
    containers = {b"COP1": _unwrapped_cop1, b"COP2": _unwrapped_cop2}
    if data[:4] not in containers:
        raise ProgramFault(f"has commands of the format {data[:4]!r}, which the driver refuses")
    try:
        config, commands, fast_scratch_size = containers[data[:4]](data)
    except struct.error:
        raise ProgramFault("has commands that end inside their header") from None
    return npu_of(config), commands, fast_scratch_size


def _unwrapped_cop1(data: bytes) -> tuple[int, bytes, int | None]:
    position, config = 4, 0
    while True:
        tag, high_length, low_length = struct.unpack_from("<BBH", data, position)
        position += 4
        if tag == _COMMANDS:
            return config, data[position:][: 4 * (high_length << 16 | low_length)], None
        if tag == _CONFIG:
            config, _version = struct.unpack_from("<II", data, position)
            position += 8
        elif tag != _PADDING:
            raise ProgramFault(f"has the tag {tag} in its header, which the driver refuses")


def _unwrapped_cop2(data: bytes) -> tuple[int, bytes, int | None]:
    """One entry follows the header: its kind and length, metadata, and then the commands."""
    length, metadata_length = struct.unpack_from("<II", data, 20)
    config, _version, _features, fast_scratch_size = struct.unpack_from("<IIIQ", data, 40)
    return config, data[28 + metadata_length : 24 + length], fast_scratch_size


def npu_of(config: int) -> Npu:
    """See `ConfigRegister` in `ethos_u55.cpp` and `ethos_u85.cpp`."""
    product, macs = config >> 28, 1 << (config & 0xF)
    if product >= len(_PRODUCTS) or macs not in _MACS[_PRODUCTS[product]]:
        raise ProgramFault(f"has the config word {config:#010x}, which names no Ethos-U")
    return Npu(_PRODUCTS[product], macs)


def _operations(npu: Npu, commands: bytes) -> list[Operation]:
    """Vela sets every register anew after a branch, so one pass in order finds their values."""
    words = struct.unpack_from(f"<{len(commands) // 4}I", commands)
    interface, operations = npu.interface, []
    registers: dict[str, int] = {}
    numbered = enumerate(words)
    for position, word in numbered:
        code, value = word & 0xFFFF, word >> 16
        if code & LONG:
            value |= next(numbered, (0, 0))[1] << 16
        if name := interface.registers.get(code):
            registers[name] = value
        elif name := interface.operations.get(code):
            operations.append(Operation(npu, 4 * position, name, {**registers, name: value}))
        else:
            raise ProgramFault(
                f"has the command {code:#06x} at {4 * position:#x}, which an {npu.name} lacks"
            )
    return operations
