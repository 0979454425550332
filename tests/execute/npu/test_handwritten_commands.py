"""The interpreter on streams of a few commands, for what Vela does not compile on purpose."""

import struct
from fractions import Fraction
from math import ceil, floor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_commands import STOP, assembled, copy, elementwise, feature_map, outcome_of
from pytest_delegation.backends.ethos_u.payload import read_program
from pytest_delegation.execute.npu.interpreter import NpuProgram, run
from pytest_delegation.execute.npu.rounding import scaled


def test_a_sound_stream():
    outcome = outcome_of([*elementwise(1, [0], [0], [16]), *copy(16, 32), STOP])
    assert (outcome.outputs, outcome.operations) == ([b"\2\4\6\10"], 1)
    assert (outcome.fault, outcome.unknown) == (None, None)


@pytest.mark.parametrize(
    ("commands", "fault"),
    [
        (copy(0, 62), "DMA_START command at 0x24 writes outside the scratch memory: at bytes 62"),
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
    ("commands", "npu", "fault"),
    [
        ([(0x0009, 0)], "u55", "has the command 0x0009 at 0x0, which an ethos-u55-128 lacks"),
        ([(0x0007, 0)], "u65", "has the command 0x0007 at 0x0, which an ethos-u65-256 lacks"),
        (elementwise(33, [0], [0], [32]), "u55", "the value 33 for mode in ELEMENTWISE, which is"),
        (elementwise(1, [0], [0], [32], activation=5), "u55", "value 5 for activation_function"),
    ],
)
def test_a_command_that_the_npu_lacks_is_a_fault(commands, npu, fault):
    outcome = outcome_of([*commands, STOP], npu=npu)
    assert (fault in outcome.fault, outcome.unknown) == (True, None)


@pytest.mark.parametrize(
    ("offset", "byte", "fault"),
    [(3, ord("9"), "format b'COP9'"), (4, 9, "tag 9 in its header"), (8, 1, "names no Ethos-U")],
)
def test_a_header_that_the_driver_refuses_is_a_fault(offset, byte, fault):
    data = bytearray(assembled([STOP]))
    data[offset] = byte
    assert fault in run(NpuProgram(bytes(data), b"", 16, (), ()), []).fault


def test_what_the_npu_has_and_the_interpreter_lacks_is_no_fault():
    outcome = outcome_of([*elementwise(1, [0], [0], [32], activation=3), STOP])
    assert outcome.fault is None
    assert outcome.unknown == "the value TANH for activation_function in ACTIVATION"


def wide_results(mode, first, second, *more):
    """Of an elementwise operation on four int32 values."""
    *registers, operation = elementwise(mode, [0], [16], [32])
    wide = [("IFM_PRECISION", 1 | 2 << 2), ("IFM2_PRECISION", 1 | 2 << 2)]
    commands = [*registers, *wide, ("OFM_PRECISION", 1 | 2 << 1), *more, operation, STOP]
    given = struct.pack("<8i", *first, *second)
    return struct.unpack("<4i", outcome_of(commands, given, output_size=16).outputs[0])


def test_a_u55_saturates_a_32_bit_product_and_wraps_a_left_shift():
    global_scale = ("OFM_PRECISION", 1 | 2 << 1 | 1 << 8)
    products = wide_results(
        0, [70_000, -70_000, 46_340, 3], [70_000] * 2 + [46_340, -5], global_scale
    )
    assert products == (2**31 - 1, -(2**31), 46_340**2, -15)
    assert wide_results(9, [3, 5, -1, 1], [31, 30, 4, 0]) == (-(2**31), 2**30, -16, 1)


def test_a_u55_adds_no_zero_point_to_a_32_bit_output():
    zero_point = ("OFM_ZERO_POINT", 7)
    assert wide_results(1, [1, 2, 3, 4], [10] * 4, zero_point) == (11, 12, 13, 14)
    narrow = outcome_of([zero_point, *elementwise(1, [0], [0], [32]), STOP])
    assert narrow.outputs == [bytes([9, 11, 13, 15])]


@pytest.mark.parametrize("scales", [0, 16], ids=["none", "stale"])
@pytest.mark.parametrize(
    ("mode", "padding", "expected"),
    [(0, 0, [4, 8, 8]), (1, 1, [2, 3, 6]), (1, 0, None)],
    ids=["max", "padded average", "average"],
)
def test_only_a_u55s_unpadded_average_pool_reads_channel_scales(mode, padding, expected, scales):
    row = [
        (f"{name}_{register}", value)
        for name in ("IFM", "OFM")
        for register, value in (("WIDTH0_M1", 3), ("STRIDE_X", 1))
    ]
    commands = [
        *(*feature_map("IFM", 0), *feature_map("OFM", 32), *row),
        *[("OFM_WIDTH_M1", 2), ("KERNEL_WIDTH_M1", 1), ("IFM_PAD_LEFT", padding)],
        *[("ACTIVATION_MIN", 0xFF80), ("ACTIVATION_MAX", 127), ("SCALE_LENGTH", scales)],
        *[("POOL", mode), STOP],
    ]
    # No bias, a scale of 3 and no shift.
    record = struct.pack("<5xIB6x", 3, 0)
    outcome = outcome_of(commands, bytes([2, 4, 8, 6]), output_size=3, weights=record)
    if expected or scales:
        assert outcome.outputs == [bytes(expected or [18, 36, 42])]
    else:
        assert "has fewer scales than channels" in outcome.fault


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
