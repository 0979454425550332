"""Every target, board settings, Vela's estimates and the budgets."""

import csv

import pytest
import torch
from ethosu.vela.architecture_features import Accelerator
from torch import nn

from installed import EXECUTORCH
from pytest_delegation import EthosU
from pytest_delegation.backends.ethos_u.board import ACCELERATORS
from small_models import KeywordSpotter
from support import ROOT, describe_failure, only_on, ops, run_velas_command
from tiny_models import Conv, Split, image

U55 = "ethos-u55-128"


@pytest.mark.real
def test_the_targets_are_those_that_vela_knows():
    assert set(ACCELERATORS) == {accelerator.value for accelerator in Accelerator}


@pytest.mark.parametrize("name", [n for n in ACCELERATORS if "u65" not in n or EXECUTORCH > (1, 2)])
def test_every_accelerator(check, name):
    result = check(Conv(), image(), target=name)
    assert (result.status, result.numerics.runner) == ("delegated", "tosa")
    estimates = result.estimates
    assert min(estimates.flash_bytes, estimates.cycles, estimates.sram_bytes + estimates.dram_bytes)


def velas_own_figures(tosa):
    run_velas_command(tosa, U55, "Ethos_U55_High_End_Embedded", "Shared_Sram")
    (summary,) = tosa.parent.glob(f"{tosa.stem}_summary*.csv")
    (row,) = csv.DictReader(summary.read_text().splitlines())
    memory = (float(row[f"{name}_memory_used"]) * 1024 for name in ("sram", "off_chip_flash"))
    return *memory, int(row["cycles_total"])


def figures(estimate):
    return estimate.sram_bytes, estimate.flash_bytes, estimate.cycles


@pytest.mark.essential
def test_estimates_of_two_delegates(check, tmp_path):
    estimates = check(Split(), image(), artifacts=tmp_path).estimates
    own = [velas_own_figures(tmp_path / f"delegate_{n}.tosa") for n in (0, 1)]
    assert own[0] != own[1]
    assert list(map(figures, estimates.per_delegate)) == own
    sram, flash, cycles = zip(*own, strict=True)
    assert figures(estimates) == (max(sram), sum(flash), sum(cycles))


def test_weights_in_sram_count_as_sram(check):
    model, x = nn.Sequential(nn.Linear(256, 128), nn.Linear(128, 8)).eval(), torch.randn(1, 256)
    result = check(model, x, target="ethos-u85-128", max_sram=16 * 1024)
    assert result.status == "over_budget"
    assert result.estimates.sram_bytes > result.estimates.flash_bytes > 256 * 128


def test_delegates_share_working_memory_but_not_weights(check):
    estimates = check(Split(), image(), target=EthosU(U55, memory_mode="Sram_Only")).estimates
    working = [each.sram_bytes - each.flash_bytes for each in estimates.per_delegate]
    assert len(working) == 2
    assert estimates.sram_bytes == max(working) + estimates.flash_bytes


def test_real_on_chip_flash_is_no_sram(check, tmp_path):
    ini = (ROOT / "example_models/board.ini").read_text().replace("OffChipFlash", "OnChipFlash")
    (tmp_path / "board.ini").write_text(ini)
    board = EthosU(U55, system_config="Doorbell_U55", config_ini=tmp_path / "board.ini")
    estimates = check(nn.Linear(256, 128).eval(), torch.randn(1, 256), target=board).estimates
    assert estimates.flash_bytes > 256 * 128 > estimates.sram_bytes


def test_estimates_leave_out_probes(check, tmp_path):
    result = check(Conv(), torch.randn(1, 3, 512, 512), numerics="off", artifacts=tmp_path)
    assert figures(result.estimates) == velas_own_figures(tmp_path / "delegate_0.tosa")
    if EXECUTORCH == (1, 6):
        assert (tmp_path / "vela.log").read_text().count("$ vela") > 1


@pytest.mark.parametrize(
    ("budget", "figure"),
    [("max_sram", "sram_bytes"), ("max_flash", "flash_bytes"), ("max_cycles", "cycles")],
)
def test_budget_holds_to_the_last_unit(check, budget, figure):
    model, x = Conv(), image()
    needed = getattr(check(model, x).estimates, figure)
    assert check(model, x, **{budget: needed}).status == "delegated"
    result = check(model, x, **{budget: needed - 1})
    assert result.status == "over_budget"
    assert f"{budget}: limit {needed - 1:,}, needs {needed:,}" in describe_failure(result)
    assert "over by 1" in describe_failure(result)


def test_max_delegates(check):
    result = check(Split(), image(), allow={"aten.cumprod": 1}, max_delegates=1)
    assert (result.status, result.budgets[0].figure) == ("over_budget", 2)


@pytest.mark.plumbing
def test_each_board_setting_changes_the_estimates(check):
    # Large activations show the memory plan, and a dense layer the speed of the flash.
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 1, 3, stride=2))
    model.extend([nn.Flatten(), nn.Linear(14 * 15, 16)])
    x = image(size=32)
    boards = [
        {},
        {"system_config": "Ethos_U55_Deep_Embedded"},
        {"memory_mode": "Sram_Only"},
        {"extra_flags": ["--optimise", "Size"]},
        {"config_ini": ROOT / "example_models/board.ini", "system_config": "Doorbell_U55"},
    ]
    found = [check(model, x, target=EthosU(U55, **board), numerics="off") for board in boards]
    assert all(result.estimates != found[0].estimates for result in found[1:])


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({}, "float32"), ({"quantize": False}, "float32"), ({"quantized_io": True}, "int8")],
)
def test_xnnpack_runs_on_the_runtime(check, options, dtype):
    result = check(Conv(), image(), target="xnnpack", layout="crop_slice", **options)
    assert (result.status, result.numerics.runner) == ("delegated", "runtime")
    assert (result.estimates, result.program_inputs[0].dtype) == (None, dtype)


@pytest.mark.parametrize("target", ["xnnpack", U55])
def test_quantized_io_with_an_argument_named_like_a_builtin(check, target):
    result = check(nn.Linear(4, 2).eval(), torch.randn(1, 4), target=target, quantized_io=True)
    assert (result.status, result.program_inputs[0].dtype) == ("delegated", "int8")


@only_on((1, 6))
def test_xnnpack_faults(check):
    pooled = check(KeywordSpotter(3).eval(), image(), target="xnnpack", layout="channels_last")
    assert (ops(pooled), pooled.layout_is_cause) == (["aten.as_strided_copy.default"], True)
    transposed = check(Conv(), image(), target="xnnpack", layout="transpose")
    assert (transposed.error.stage, transposed.layout_is_cause) == ("numerics", True)
    assert "Expected shape (1, 4, 6, 8), but received (1, 4, 8, 6)" in transposed.error.message
