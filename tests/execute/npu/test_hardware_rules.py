"""Streams that compute the right thing, and break one rule of the hardware or just keep it."""

import pytest
from torch import nn

from npu_commands import STOP, assembled, copy, elementwise, feature_map
from pytest_delegation.execute.npu.interpreter import NpuProgram, Slot, run
from tiny_models import Conv, image

GLOBAL_SCALE = 0x101


def fault_of(commands, npu="u55", given=bytes(1024)):
    slots = (Slot(1, 0, len(given)),), (Slot(1, 0, 4),)
    program = NpuProgram(assembled([*commands, STOP], npu), bytes(256), 2048, *slots)
    outcomes = [run(program, [given]) for _ in range(2)]
    assert outcomes[0].outputs
    # The rules are checked only until a run has kept them.
    assert outcomes[0].fault == outcomes[1].fault
    return outcomes[0].fault or ""


def without(commands, name):
    return [command for command in commands if command[0] != name]


def changed(commands, **registers):
    """The registers are set just before the last command."""
    return [*commands[:-1], *registers.items(), commands[-1]]


def pool(source, target, *, rows=8, window=1, mode=0):
    """Over rows of two pixels with eight channels. Each row is a block."""
    shape = [("HEIGHT0_M1", 15), ("WIDTH0_M1", 1), ("STRIDE_X", 8), ("STRIDE_Y", 16)]
    return [
        *feature_map("IFM", source),
        *feature_map("OFM", target),
        *((f"{name}_{part}", value) for name in ("IFM", "OFM") for part, value in shape),
        *[("OFM_HEIGHT_M1", rows - 1), ("OFM_WIDTH_M1", 1), ("OFM_DEPTH_M1", 7)],
        *[("IFM_DEPTH_M1", 7), ("OFM_BLK_WIDTH_M1", 1), ("OFM_BLK_DEPTH_M1", 7)],
        *[("OFM_PRECISION", GLOBAL_SCALE), ("OFM_SCALE", 1), ("KERNEL_HEIGHT_M1", window - 1)],
        ("POOL", mode),
    ]


@pytest.mark.parametrize(
    ("commands", "wait"),
    [
        ([*elementwise(1, [0], [0], [16]), *copy(16, 32)], "KERNEL_WAIT"),
        ([*elementwise(1, [0], [0], [16]), *copy(32, 0)], "KERNEL_WAIT"),
        ([*copy(0, 32), *elementwise(1, [0], [32], [16])], "DMA_WAIT"),
        ([*copy(16, 32), *elementwise(1, [0], [0], [16])], "DMA_WAIT"),
    ],
)
def test_a_missing_wait(commands, wait):
    assert fault_of(commands) == ""
    assert f"lacks a {wait}" in fault_of(without(commands, wait))


def test_no_wait_is_needed_for_other_bytes_or_an_operation_that_has_ended():
    apart = [*elementwise(1, [0], [0], [16]), *copy(0, 20)]
    assert fault_of(without(apart, "KERNEL_WAIT")) == ""
    long_ago = [*elementwise(1, [0], [0], [16]), *elementwise(1, [0], [0], [48]) * 2, *copy(16, 32)]
    assert fault_of(without(long_ago, "KERNEL_WAIT")) == ""


@pytest.mark.parametrize(("npu", "is_under_way"), [("u55", False), ("u65", True)])
def test_a_u65_has_two_transfers_under_way(npu, is_under_way):
    last = changed(elementwise(1, [0], [32], [16]), OFM_BLK_HEIGHT_M1=1)
    commands = without([*copy(0, 32), *copy(0, 48), *last], "DMA_WAIT")
    assert ("lacks a DMA_WAIT" in fault_of(commands, npu)) == is_under_way


@pytest.mark.parametrize(("window", "most"), [(6, 2), (7, 1), (8, 0)])
def test_blockdep_may_reach_up_to_the_first_row_that_is_needed(window, most):
    def fault(blockdep):
        second = changed(pool(256, 512, rows=1, window=window), BLOCKDEP=blockdep)
        return fault_of([*pool(0, 256), *second])

    assert fault(most) == ""
    assert f"has a BLOCKDEP of {most + 1}, so it may read its input before" in fault(most + 1)


def test_an_operation_may_write_only_over_input_that_it_has_done_with():
    assert fault_of(pool(16, 16, window=3)) == fault_of(pool(16, 0, window=3)) == ""
    assert "overwrites its own input" in fault_of(pool(16, 32, window=3))
    assert fault_of(elementwise(1, [0], [0], [0])) == ""


@pytest.mark.parametrize(
    ("registers", "words"),
    [
        ({"OFM_BLK_HEIGHT_M1": 32}, "block of 33 x 2 x 8, which is larger than an ethos-u55-128"),
        ({"OFM_BLK_WIDTH_M1": 2}, "block of 1 x 3 x 8, which is no multiple of its microblock"),
        ({"OFM_BLK_HEIGHT_M1": 31, "OFM_BLK_WIDTH_M1": 15}, "buffers do not fit"),
        ({"AB_START": 23}, "buffers do not fit"),
        ({"AB_START": 4, "IFM_IB_END": 5}, "buffers do not fit"),
        ({"IFM_PRECISION": 0x41, "IFM_BASE0": 8}, "of its IFM that is no multiple of 16"),
        ({"IFM_PRECISION": 0x05, "IFM_STRIDE_Y": 33}, "of its IFM that is no multiple of 2"),
    ],
)
def test_sizes_and_alignments(registers, words):
    assert fault_of(changed(pool(0, 256), AB_START=22)) == ""
    assert words in fault_of(changed(pool(0, 256), **registers))


def test_a_table_is_loaded_at_a_multiple_of_16():
    assert fault_of(copy(0, 16, length=16, regions=(0, 0x103))) == ""
    assert "no multiple of 16" in fault_of(copy(0, 8, length=16, regions=(0, 0x103)))


def test_a_sum_must_fit_its_accumulator():
    def fault(accumulator):
        wide = {"IFM_PRECISION": 0x09, "IFM_STRIDE_X": 32, "IFM_STRIDE_Y": 64}
        commands = changed(pool(0, 1024, mode=2), ACC_FORMAT=accumulator, **wide)
        return fault_of(commands, given=b"\0\0\0\x20" * 256)

    assert "overflows its 32-bit accumulator" in fault(0)
    assert fault(1) == ""


def test_a_u85_sums_channels_only_in_32_bits():
    assert fault_of(pool(0, 256, mode=2), "u85") == ""
    assert "48-bit accumulators" in fault_of(changed(pool(0, 256, mode=2), ACC_FORMAT=1), "u85")


def test_a_u85_copies_an_indexed_row_only_with_its_count():
    indexed = [("DMA0_IDX_REGION", 1), *copy(0, 32, regions=(1, 0x801))]
    assert fault_of([("DMA0_SIZE0", 1), *indexed], "u85") == ""
    assert "with DMA0_SIZE0 at 0 and not 1" in fault_of(indexed, "u85")


def test_an_activation_after_one_that_is_fused_into_a_transpose_is_no_alarm(check):
    model = nn.Sequential(Conv(), nn.Tanh(), nn.ReLU()).eval()
    assert check(model, image()).program_run.matches


def test_only_the_first_block_of_a_window_that_skips_rows_is_judged():
    down_by_3 = changed(pool(256, 512, rows=3), KERNEL_STRIDE=1 << 9, BLOCKDEP=3)
    assert fault_of([*pool(0, 256, rows=7), *down_by_3]) == ""
    assert "BLOCKDEP" in fault_of([*pool(0, 256, rows=3), *down_by_3])
