"""Assemble streams of a few commands, for what Vela does not compile on purpose."""

import struct

from pytest_delegation.execute.npu.interpreter import NpuProgram, Slot, run
from pytest_delegation.execute.npu.registers import LONG, U55, U85

CONFIGS = {"u55-32": 5, "u55": 7, "u65": 1 << 28 | 8, "u85": 2 << 28 | 8}
STOP = ("STOP", 0)


def assembled(commands, npu="u55"):
    """Each command is a name or a code, and a value. A long one's value is its second word."""
    interface = U85 if npu == "u85" else U55
    codes = {name: code for code, name in (interface.operations | interface.registers).items()}
    words = []
    for name, value, *parameter in commands:
        code = codes.get(name, name)
        words += [code | sum(parameter) << 16, value] if code & LONG else [code | value << 16]
    header = [1, CONFIGS[npu], 0, 2 | len(words) << 16]
    return b"COP1" + struct.pack(f"<{len(header) + len(words)}I", *header, *words)


def copy(source, destination, length=4, regions=(1, 1)):
    """With the waits that it may need, before it and after it."""
    return [
        *zip(("DMA0_SRC_REGION", "DMA0_DST_REGION"), regions, strict=True),
        *[("DMA0_SRC", source), ("DMA0_DST", destination), ("DMA0_LEN", length)],
        *[("KERNEL_WAIT", 0), ("DMA_START", 0), ("DMA_WAIT", 0)],
    ]


def feature_map(name, address, region=1):
    return [(f"{name}_REGION", region), (f"{name}_BASE0", address), (f"{name}_PRECISION", 1)]


def elementwise(mode, first, second, output, activation=0):
    """On four int8 values. The mode 0 multiplies, and 1 adds."""
    return [
        *feature_map("IFM", *first),
        *feature_map("IFM2", *second),
        *feature_map("OFM", *output),
        *[("OFM_DEPTH_M1", 3), ("OPA_SCALE", 1), ("OPB_SCALE", 1)],
        *[("OFM_BLK_WIDTH_M1", 1), ("OFM_BLK_DEPTH_M1", 7)],
        *[("ACTIVATION_MIN", 0xFF80), ("ACTIVATION_MAX", 127), ("ACTIVATION", activation)],
        ("ELEMENTWISE", mode),
    ]


def outcome_of(commands, given=b"\1\2\3\4", npu="u55", output_size=4, weights=bytes(256)):
    slots = (Slot(1, 0, len(given)),), (Slot(1, 32, output_size),)
    return run(NpuProgram(assembled(commands, npu), weights, 64, *slots), [given])
