"""The run of the `.pte` itself: on sound files, and on files with a byte changed."""

import struct
from dataclasses import asdict

import pytest
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec
from torch import nn

import plain_recipe
from pytest_delegation import DelegationError
from pytest_delegation.report.failure import require_passed
from support import block_at, describe_failure, flatc_found, only_on
from tiny_models import Conv, Split, image

U55 = "ethos-u55-128"


def changed(change):
    """A function for `lower=`, whose file differs from all that its manager knows."""

    def lower(model, inputs):
        with flatc_found():
            manager = plain_recipe.lower(model, inputs, target=U55).to_executorch()
        change(data := bytearray(manager.buffer))
        manager._buffer = bytes(data)
        return manager

    return lower


def test_a_sound_file(check):
    model, data = Conv(), [image() for _ in range(3)]
    result = check(model, data[0], calibration=data[1:])
    assert (result.status, result.warnings, result.compiler_fault) == ("delegated", (), None)
    found = asdict(result.program_run)
    assert found.pop("npu_operations") > 0
    assert found == {
        "runner": "commands",
        # Those of `numerics`, and one that spans the whole range.
        "samples": 4,
        "matches": True,
        "max_steps": 0,
        "problem": None,
        "at_fault": None,
        "simulator_agrees": None,
        "vectors": 0,
        "method": None,
    }
    again = check(model, data[0], calibration=data[1:])
    assert (again.reused, again.program_run) == (True, result.program_run)
    assert check(model, data[0], numerics="off").program_run is None


def test_delegates_with_a_cpu_op_between_them(check):
    result = check(Split(), image())
    assert (result.delegates, result.program_run.matches) == (2, True)


def test_a_wrong_bias_is_placed_at_its_layer(check):
    def flip_a_bit_of_the_first_bias(data):
        data[block_at(data, b"weight_data")[0] + 1] ^= 0x40

    result = check(Conv(), image(), lower=changed(flip_a_bit_of_the_first_bias))
    assert (result.status, result.numerics.matches) == ("mismatch", True)
    run, fault = result.program_run, result.compiler_fault
    assert (run.matches, run.at_fault, run.max_steps > 1) == (False, "commands", True)
    assert (fault.module, fault.source_line, fault.known_as) == (
        "conv",
        "return self.conv(x)",
        None,
    )
    for text in (
        "Conv is compiled wrongly for ethos-u55-128",
        "The graph that Vela was given is right. The commands that it made are not:",
        f"output 0 is up to {run.max_steps} steps off, in ",
        " of 192 values, on the example input.",
        "It first goes wrong at conv2d in conv (Conv2d)",
    ):
        assert text in describe_failure(result)


@pytest.mark.plumbing
def test_weights_that_end_the_decoder_are_a_mismatch(check):
    def cut_the_stream_short(data):
        # This is the command that sets WEIGHT_LENGTH.
        struct.pack_into("<I", data, data.index(b"\x21\x40\0\0", data.index(b"COP1")) + 4, 16)

    result = check(Conv(), image(), lower=changed(cut_the_stream_short))
    assert (result.status, result.program_run.max_steps) == ("mismatch", None)
    assert "The weights are damaged" in describe_failure(result)
    # No tensor in memory shows where, so the model is shrunk.
    assert (result.shrunk.ops, result.compiler_fault.module) == (("aten.conv2d.default",), "conv")


@pytest.mark.plumbing
def test_one_step_at_a_value_that_only_the_whole_range_has(check):
    def change_one_entry_of_the_table(data):
        data[block_at(data, b"weight_data")[0] + 100] ^= 1

    two_values = torch.tensor([[-3.0, 3.0] * 128])
    result = check(nn.Tanh().eval(), two_values, lower=changed(change_one_entry_of_the_table))
    assert (result.status, result.program_run.max_steps) == ("mismatch", 1)
    assert "1 of 256 values, on an input that spans the whole" in result.program_run.problem


@pytest.mark.plumbing
def test_a_fault_outside_the_delegate(check):
    model, x = Conv(), image()
    scale = check(model, x, quantized_io=True).program_outputs[0].scale

    def double_the_outputs_scale(data):
        struct.pack_into("<d", data, data.index(struct.pack("<d", scale)), 2 * scale)

    result = check(model, x, lower=changed(double_the_outputs_scale))
    assert (result.status, result.program_run.at_fault) == ("mismatch", "file")
    assert "The NPU's commands are right." in describe_failure(result)


@pytest.mark.plumbing
def test_an_unknown_command_is_a_warning(check):
    def replace_the_stop(data):
        start, length = block_at(data, b"cmd_data")
        data[start + length - 4] = 9

    result = check(Conv(), image(), lower=changed(replace_the_stop))
    assert (result.status, result.program_run.matches) == ("delegated", None)
    (warning,) = result.warnings
    assert warning.startswith("The .pte itself was not run: it has the command 0x0009, at 0x")
    with pytest.raises(DelegationError, match="was not run"):
        require_passed(result, strict=True)


@only_on((1, 6))
def test_weights_in_a_file_of_their_own(check, monkeypatch):
    from executorch.backends.arm.ethosu.compile_spec import VelaExternalBlockPlacements

    def outside(*arguments, **settings):
        placements = VelaExternalBlockPlacements(weight_data="flash")
        return EthosUCompileSpec(*arguments, **settings, external_block_placements=placements)

    monkeypatch.setattr(plain_recipe, "EthosUCompileSpec", outside)
    result = check(Conv(), image(), lower=changed(lambda data: None))
    assert (result.memory.weight_bytes, result.program_run.matches) == (None, True)
