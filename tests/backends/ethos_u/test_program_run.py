"""The run of the `.pte` itself: on sound files, and on files with a byte changed."""

import struct
from dataclasses import asdict

import pytest
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec
from torch import nn

import plain_recipe
from pytest_delegation import (
    DelegationError,
    DelegationSetupError,
    EthosU,
    assert_fully_delegated,
    load,
)
from support import block_at, describe_failure, flatc_found, main, only_on, serialized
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


@pytest.mark.essential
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
        "skipped_kernels": (),
        "vectors": 0,
        "method": None,
    }
    again = check(model, data[0], calibration=data[1:])
    assert (again.reused, again.program_run) == (True, result.program_run)
    assert check(model, data[0], numerics="off").program_run is None


def test_delegates_with_a_cpu_op_between_them(check):
    result = check(Split(), image())
    assert (result.delegates, result.program_run.matches) == (2, True)


@pytest.mark.essential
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


class Pooled(nn.Sequential):
    """A U55 leaves its pool on the CPU."""

    def __init__(self):
        super().__init__(nn.Conv2d(3, 8, 3, padding=1), nn.AvgPool2d(4), nn.Conv2d(8, 8, 1))
        self.eval()


@pytest.mark.plumbing
def test_an_op_on_the_cpu_excuses_only_what_rounding_can_do(check):
    model, x, allow = Pooled(), torch.randn(1, 3, 16, 16), {"aten.avg_pool2d": 1}
    assert check(model, x, allow=allow).passed
    scale = check(model, x, allow=allow, quantized_io=True).program_outputs[0].scale

    def stretch_the_outputs(data):
        struct.pack_into("<d", data, data.index(struct.pack("<d", scale)), 1.04 * scale)

    result = check(model, x, allow=allow, lower=changed(stretch_the_outputs))
    assert (result.status, result.program_run.at_fault) == ("mismatch", "file")


@pytest.mark.plumbing
def test_a_cpu_that_rounds_otherwise_is_no_fault(check, monkeypatch):
    from pytest_delegation.execute.emulator import Cpu

    call, moved = Cpu.call, []

    def one_digit_up(cpu, name, *rest):
        results = call(cpu, name, *rest)
        moved.append(name)
        return [results[0] + 1e-6] if "avg_pool2d" in name else results

    # The mean of 16 integers often lies on a tie.
    monkeypatch.setattr(Cpu, "call", one_digit_up)
    result = check(Pooled(), torch.randn(1, 3, 32, 32), allow={"aten.avg_pool2d": 1})
    assert (result.status, result.program_run.matches) == ("delegated", True)
    assert moved.count("aten::avg_pool2d.out") > result.program_run.samples


@pytest.mark.plumbing
def test_a_command_that_the_npu_lacks_is_a_mismatch(check):
    def replace_the_stop(data):
        start, length = block_at(data, b"cmd_data")
        data[start + length - 4] = 9

    result = check(Conv(), image(), lower=changed(replace_the_stop))
    assert (result.status, result.program_run.matches) == ("mismatch", False)
    assert "has the command 0x0009 at 0x" in describe_failure(result)


@pytest.mark.plumbing
def test_commands_that_the_interpreter_lacks_get_no_verdict(check):
    def use_the_built_in_tanh(data):
        # This is the command that sets ACTIVATION.
        data[data.index(b"\x25\x01\0", data.index(b"COP1")) + 2] = 3

    options = {"lower": changed(use_the_built_in_tanh)}
    result = check(Conv(), image(), **options)
    assert (result.status, result.error.inconclusive) == ("error", True)
    assert "the value TANH for activation_function" in result.error.message
    assert 'set numerics="off"' in result.error.message
    assert check(Conv(), image(), numerics="off", **options).passed


class Product(nn.Module):
    def forward(self, a, b):
        return a * b


@only_on((1, 6))
def test_an_int32_product_saturates_on_a_u55_where_pytorch_wraps(check):
    small, large = (torch.full((1, 4), n, dtype=torch.int32) for n in (46_000, 70_000))
    assert check(Product().eval(), (small, small.clone())).passed
    result = check(Product().eval(), (large, large.clone()))
    assert (result.status, result.program_run.max_steps) == ("mismatch", 2**31 - 1 - 605_032_704)
    assert "saturates" in result.compiler_fault.known_as


BOARD_WITH_256_MACS = """
[architecture]
macs=256

[System_Config.Ethos_U55_Board]
core_clock=400e6
axi0_port=Sram
axi1_port=OffChipFlash
Sram_clock_scale=1.0
OffChipFlash_clock_scale=0.25

[Memory_Mode.Shared_Sram]
const_mem_area=Axi1
arena_mem_area=Axi0
cache_mem_area=Axi0
"""


@pytest.mark.plumbing
def test_commands_for_another_npu_size_than_the_target(check, tmp_path, capsys):
    (ini := tmp_path / "board.ini").write_text(BOARD_WITH_256_MACS)
    board = {"config_ini": str(ini), "system_config": "Ethos_U55_Board"}
    result = check(Conv(), image(), target=EthosU(U55, **board), numerics="off", fixes=True)
    assert (result.status, [f.kind for f in result.device_faults]) == ("mismatch", ["core"])
    assert "Its commands are for an ethos-u55-256" in describe_failure(result)
    assert (result.fixes, result.culprit) == ((), "settings")
    assert check(Conv(), image(), target=EthosU("ethos-u55-256", **board)).passed

    file = tmp_path / "model.pte"
    file.write_bytes(serialized(plain_recipe.lower(Conv(), image(), U55, **board)).buffer)
    with pytest.raises(DelegationError, match="NPU config mismatch"):
        assert_fully_delegated(file, target=U55)
    assert main(["check", str(file), "--target", "ethos-u55-*"]) == 1
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if " - " in line]
    assert [row[1] for row in rows] == ["fallback", "fallback", "mismatch", "fallback"]


@pytest.mark.real
@pytest.mark.plumbing
def test_every_delegate_runs_around_a_kernel_that_the_host_lacks(tmp_path):
    data = serialized(plain_recipe.lower(Pooled(), torch.randn(1, 3, 16, 16), U55)).buffer
    data = bytearray(data.replace(b"aten::avg_pool2d", b"mine::avg_pool2d"))
    (file := tmp_path / "model.pte").write_bytes(data)
    options = {"target": U55, "allow": {"mine.avg_pool2d": 1}}
    result = assert_fully_delegated(file, **options)
    run = result.program_run
    assert (run.matches, run.skipped_kernels) == (True, ("mine::avg_pool2d.out",))
    assert "run on made-up values" in result.warnings[0]
    with pytest.raises(DelegationSetupError, match="which PyTorch does not know"):
        load(file)(torch.randn(1, 3, 16, 16))

    for header in (data.index(b"scratch_size"), data.rindex(b"scratch_size")):
        struct.pack_into("<I", damaged := bytearray(data), header + 32, 16)
        file.write_bytes(damaged)
        with pytest.raises(DelegationError, match="outside the scratch memory"):
            assert_fully_delegated(file, **options)


@only_on((1, 6))
def test_weights_in_a_file_of_their_own(check, monkeypatch):
    from executorch.backends.arm.ethosu.compile_spec import VelaExternalBlockPlacements

    def outside(*arguments, **settings):
        placements = VelaExternalBlockPlacements(weight_data="flash")
        return EthosUCompileSpec(*arguments, **settings, external_block_placements=placements)

    monkeypatch.setattr(plain_recipe, "EthosUCompileSpec", outside)
    result = check(Conv(), image(), lower=changed(lambda data: None))
    assert (result.memory.weight_bytes, result.program_run.matches) == (None, True)
