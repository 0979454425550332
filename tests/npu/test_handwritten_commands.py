"""The interpreter on streams of a few commands, for what Vela does not compile on purpose."""

import struct
from fractions import Fraction
from math import ceil, floor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_delegation.backends.ethos_u.payload import read_program
from pytest_delegation.npu.interpreter import NpuProgram, Slot, run
from pytest_delegation.npu.registers import LONG, U55, U85
from pytest_delegation.npu.rounding import scaled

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
    return [
        *zip(("DMA0_SRC_REGION", "DMA0_DST_REGION"), regions, strict=True),
        *[("DMA0_SRC", source), ("DMA0_DST", destination), ("DMA0_LEN", length), ("DMA_START", 0)],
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
        *[("ACTIVATION_MIN", 0xFF80), ("ACTIVATION_MAX", 127), ("ACTIVATION", activation)],
        ("ELEMENTWISE", mode),
    ]


def outcome_of(commands, given=b"\1\2\3\4", npu="u55", output_size=4, weights=bytes(256)):
    slots = (Slot(1, 0, len(given)),), (Slot(1, 32, output_size),)
    return run(NpuProgram(assembled(commands, npu), weights, 64, *slots), [given])


def test_a_sound_stream():
    outcome = outcome_of([*elementwise(1, [0], [0], [16]), *copy(16, 32), STOP])
    assert (outcome.outputs, outcome.operations) == ([b"\2\4\6\10"], 1)
    assert (outcome.fault, outcome.unknown) == (None, None)


@pytest.mark.parametrize(
    ("commands", "fault"),
    [
        (copy(0, 62), "DMA_START command at 0x20 writes outside the scratch memory: at bytes 62"),
        (elementwise(1, [61], [0], [32]), "reads outside the scratch memory: at bytes 61 to 65"),
        (copy(254, 32, regions=(0, 1)), "reads outside the weights"),
        (copy(0, 0, regions=(1, 0)), "writes into the weights, which are read-only"),
        (copy(0, 32, regions=(3, 1)), "reads in region 3, which the runtime does not supply"),
        (copy(0, 24 * 1024, regions=(1, 0x103)), "writes outside the NPU's internal RAM"),
        (elementwise(1, [0], [0], [32], activation=16), "reads its table's entries from where"),
        ([], "depends on memory that nothing has written"),
        (copy(16, 32), "depends on memory that nothing has written"),
        (elementwise(1, [0], [16], [32]), "depends on memory that nothing has written"),
    ],
)
def test_faults_of_the_program(commands, fault):
    assert fault in outcome_of([*commands, STOP]).fault


def test_a_stream_must_stop():
    assert outcome_of(copy(0, 32)).fault == "The program has no STOP at the end of its commands."


def test_unwritten_memory_is_no_fault_if_the_result_does_not_depend_on_it():
    times_zero = outcome_of([*elementwise(0, [16], [0, 0], [32]), STOP])
    assert (times_zero.outputs, times_zero.fault) == ([bytes(4)], None)
    copied_along = outcome_of([*copy(0, 32, length=16), STOP])
    assert (copied_along.outputs, copied_along.fault) == ([b"\1\2\3\4"], None)


@pytest.mark.parametrize(("npu", "ram", "survives"), [("u55", 24, True), ("u55-32", 16, False)])
def test_a_small_u55_loses_its_tables_to_an_operation_without_one(npu, ram, survives):
    load = copy(0, (ram - 2) * 1024, length=256, regions=(0, 0x103))
    looked_up = [*elementwise(1, [0], [0], [32], activation=16), STOP]
    table = bytes(range(256))
    assert outcome_of([*load, *looked_up], npu=npu, weights=table).outputs == [b"\x82\x84\x86\x88"]
    between = outcome_of([*load, *elementwise(1, [0], [0], [16]), *looked_up], npu=npu)
    assert (between.fault is None) == survives


@pytest.mark.parametrize(
    ("commands", "unknown"),
    [
        ([(0x0009, 0)], "the command 0x0009, at 0x0"),
        (elementwise(33, [0], [0], [32]), "the value 33 for mode in ELEMENTWISE"),
        (elementwise(1, [0], [0], [32], activation=3), "the value 3 for activation_function"),
    ],
)
def test_what_is_not_known_is_no_fault(commands, unknown):
    outcome = outcome_of([*commands, STOP])
    assert outcome.fault is None
    assert outcome.unknown.startswith(unknown)


def test_a_u65_skips_between_rows():
    strided = [("DMA0_SIZE0", 2), ("DMA0_SKIP0", 1), *copy(0, 32, 2, regions=(1, 1 | 1 << 9))]
    outcome = outcome_of(
        [*copy(0, 32, 5, regions=(0, 1)), *strided, STOP], npu="u65", output_size=5
    )
    assert outcome.outputs == [b"\1\2\0\3\4"]


@pytest.mark.parametrize(
    ("regions", "expected"), [((1 << 11, 0), b"ccaabb"), ((0, 1 << 11), b"bbccaa")]
)
def test_a_u85_gathers_and_scatters(regions, expected):
    rows = [("DMA0_SIZE0", 3), ("DMA0_SRC_STRIDE0", 2), ("DMA0_DST_STRIDE0", 2)]
    indexed = copy(0, 32, 2, regions=(1 | 1 << 9 | regions[0], 1 | regions[1]))
    indices = struct.pack("<3I", 2, 0, 1)

    def outcome(last_row):
        commands = [*rows, ("DMA0_IDX_MAX", last_row), *indexed, STOP]
        return outcome_of(commands, b"aabbcc", "u85", output_size=6, weights=indices)

    assert outcome(last_row=2).outputs == [expected]
    assert "has the index 2, where the last row is 1" in outcome(last_row=1).fault


def block(name, content, is_external=False):
    header = struct.pack("<16sI?11x", name, len(content), is_external)
    return header + content + bytes(-len(content) % 16)


def test_state_starts_as_the_payload_says_and_lasts_from_call_to_call():
    add_to_state = [*elementwise(1, [0], [0, 5], [0, 5]), *copy(0, 32, regions=(5, 1)), STOP]
    payload = b"".join(
        [
            block(b"cmd_data", assembled(add_to_state)),
            block(b"weight_data", b"key", is_external=True),
            block(b"scratch_size", struct.pack("<I", 64)),
            block(b"persistent_size", struct.pack("<I", 16)),
            block(b"persistent_init", b"\x10\x20"),
            block(b"inputs", struct.pack("<10i", 1, 1, 1, 1, 1, 1, 4, 1, 0, 1)),
            block(b"outputs", struct.pack("<10i", 1, 1, 1, 1, 1, 1, 4, 1, 32, 1)),
            block(b"vela_end_stream", b""),
        ]
    )
    program, state = read_program(payload, {"key": b"weights"})
    assert program.weights == b"weights"
    first = run(program, [b"\1\2\3\4"], state)
    second = run(program, [b"\1\1\1\1"], first.state)
    assert (first.outputs, second.outputs) == ([b"\x11\x22\3\4"], [b"\x12\x23\4\5"])


HALF = Fraction(1, 2)
EXACTLY = {
    "NATURAL": lambda x: floor(x + HALF),
    "SYMMETRIC": lambda x: floor(x + HALF) if x >= 0 else ceil(x - HALF),
    "TRUNCATE_TO_ZERO": int,
    "TRUNCATE_TO_LOWER": floor,
}


@pytest.mark.parametrize("rounding", EXACTLY)
@given(st.integers(-(2**31), 2**31 - 1), st.integers(1, 2**31 - 1), st.integers(0, 62))
def test_rounding(rounding, value, scale, shift):
    (found,) = scaled(np.array([value]), scale, shift, rounding)
    assert found == EXACTLY[rounding](Fraction(value * scale, 2**shift))


@given(st.integers(-(2**31), 2**31 - 1), st.integers(1, 2**31 - 1), st.integers(32, 62))
def test_double_rounding_rounds_at_bit_31_and_then_away_from_zero(value, scale, shift):
    once = EXACTLY["NATURAL"](Fraction(value * scale, 2**31))
    (found,) = scaled(np.array([value]), scale, shift, "DOUBLE_SYMMETRIC")
    assert found == EXACTLY["SYMMETRIC"](Fraction(once, 2 ** (shift - 31)))
