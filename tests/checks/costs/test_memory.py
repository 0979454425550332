"""Whether a program fits: its RAM, the size of its file, and the NPU's scratch arena."""

import copy
import json
import subprocess
from importlib.resources import files

import numpy as np
import pytest
import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from torch import nn

import plain_recipe
from installed import EXECUTORCH
from pytest_delegation import DelegationError, DelegationSetupError, EthosU, assert_fully_delegated
from support import ROOT, describe_failure, flatc_found, only_on, run_velas_command
from tiny_models import Conv, image

U55 = "ethos-u55-128"
NO_NUMBERS = {"numerics": "off"}


def two_convolutions():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 3, 3, padding=1)).eval()


def planned_by_flatc(file):
    schema = files("executorch.exir._serialize") / "program.fbs"
    flatc = files("executorch.data.bin") / "flatc"
    options = ["--json", "--strict-json", "--raw-binary", "-o", file.parent]
    subprocess.run([flatc, *options, schema, "--", file], check=True, capture_output=True)
    plans = json.loads(file.with_suffix(".json").read_text())["execution_plan"]
    return sum(sum(plan["non_const_buffer_sizes"]) for plan in plans)


def sizes_by_velas_command(tosa, board):
    run_velas_command(tosa, board.name, board.system_config, board.memory_mode)
    with np.load(tosa.with_name(f"{tosa.stem}_vela.npz")) as compiled:
        return {
            "scratch": int(compiled["scratch_shape"][0]),
            "cache": int(compiled["scratch_fast_shape"][0]),
            "weights": compiled["weight_data"].nbytes,
        }


@pytest.mark.parametrize(
    ("name", "system_config", "memory_mode", "in_ram"),
    [
        (U55, "Ethos_U55_High_End_Embedded", "Shared_Sram", ["scratch"]),
        (U55, "Ethos_U55_High_End_Embedded", "Sram_Only", ["scratch", "weights"]),
        ("ethos-u85-256", "Ethos_U85_SYS_DRAM_Mid", "Shared_Sram", ["scratch"]),
        ("ethos-u85-256", "Ethos_U85_SYS_DRAM_Mid", "Dedicated_Sram_384KB", ["scratch", "cache"]),
    ],
)
@pytest.mark.essential
def test_ram_in_each_memory_mode(check, tmp_path, name, system_config, memory_mode, in_ram):
    board = EthosU(name, system_config=system_config, memory_mode=memory_mode)
    result = check(two_convolutions(), image(size=16), target=board, artifacts=tmp_path)
    file = tmp_path / "model.pte"
    vela = sizes_by_velas_command(tmp_path / "delegate_0.tosa", board)
    assert all(vela[part] for part in in_ram)
    assert result.memory.ram_bytes == planned_by_flatc(file) + sum(vela[part] for part in in_ram)
    assert result.memory.pte_bytes == file.stat().st_size

    # The file alone gives the same figures, or says that it cannot.
    budgets = {"max_flash": result.estimates.flash_bytes, "max_pte": result.memory.pte_bytes}
    writable = {"max_ram": result.memory.ram_bytes, "max_sram": result.estimates.sram_bytes}
    if "cache" in in_ram:
        for budget, limit in writable.items():
            with pytest.raises(DelegationSetupError, match=f"{budget} cannot be checked.*lower="):
                assert_fully_delegated(file, target=board, **{budget: limit})
    else:
        budgets |= writable
    found = assert_fully_delegated(file, target=board, **budgets)
    assert {budget.name: budget.figure for budget in found.budgets} == budgets


def test_float_buffers_break_a_budget_that_the_npu_alone_keeps(check):
    model, x = two_convolutions(), torch.randn(1, 3, 64, 64)
    budgets = {"max_sram": 96 * 1024, "max_ram": 128 * 1024, **NO_NUMBERS}
    result = check(model, x, **budgets)
    assert [budget.name for budget in result.budgets if budget.excess] == ["max_ram"]
    memory, text = result.memory, describe_failure(result)
    assert f"{memory.planned_bytes:,}  buffers that the .pte plans" in text
    assert f"{memory.scratch_bytes:,}  the NPU's scratch arena" in text
    assert x.nbytes <= memory.float_io_bytes < memory.planned_bytes
    assert "quantized_io=True makes them integers" in text

    mended = check(model, x, quantized_io=True, **budgets)
    assert (mended.status, mended.memory.float_io_bytes) == ("delegated", 0)


@pytest.mark.parametrize("target", [U55, "xnnpack"])
@pytest.mark.parametrize(("budget", "figure"), [("max_ram", "ram_bytes"), ("max_pte", "pte_bytes")])
def test_budget_holds_to_the_last_byte(check, target, budget, figure):
    model, x = Conv(), image()
    needed = getattr(check(model, x, target=target).memory, figure)
    assert check(model, x, target=target, **{budget: needed}).status == "delegated"
    assert check(model, x, target=target, **{budget: needed - 1}).status == "over_budget"


def test_scratch_that_arms_compiler_refuses_gets_a_warning(check, tmp_path):
    model, x = nn.Conv2d(3, 16, 1).eval(), torch.randn(1, 3, 384, 384)
    result = check(model, x, artifacts=tmp_path, **NO_NUMBERS)
    (warning,) = result.warnings
    assert f"needs {result.memory.scratch_bytes:,} bytes" in warning
    assert result.memory.scratch_bytes > 2 * 2**20

    file = tmp_path / "model.pte"
    assert assert_fully_delegated(file, target=U55).warnings == (warning,)
    assert not assert_fully_delegated(file, target=EthosU(U55, max_scratch_size=2**23)).warnings
    with pytest.raises(DelegationError, match="max_scratch_size: limit 2,097,152"):
        assert_fully_delegated(file, target=EthosU(U55, max_scratch_size=2**21))


def test_max_scratch_size(check, tmp_path):
    model, x = Conv(), image()
    needed = check(model, x).memory.scratch_bytes
    over = check(model, x, target=EthosU(U55, max_scratch_size=needed - 1))
    assert (over.status, over.target) == ("over_budget", f"{U55}-scratch_{needed - 1}")
    within = check(model, x, target=EthosU(U55, max_scratch_size=needed), artifacts=tmp_path)
    assert within.status == "delegated"
    if EXECUTORCH >= (1, 6):
        plain = plain_recipe.lower(model, x, U55, max_scratch_size=needed).to_executorch()
        assert (tmp_path / "model.pte").read_bytes() == plain.buffer


@pytest.mark.parametrize("size", [0, -1, 1.5, True, "2M"])
def test_bad_max_scratch_size(size):
    with pytest.raises(DelegationSetupError, match="whole number of bytes above 0"):
        EthosU(U55, max_scratch_size=size)


@pytest.mark.real
def test_buffers_that_the_firmware_brings_count_too():
    x = image()
    edge = plain_recipe.lower(Conv(), x, U55)
    planning = MemoryPlanningPass(alloc_graph_input=False)
    with flatc_found():
        own = copy.deepcopy(edge).to_executorch(
            ExecutorchBackendConfig(memory_planning_pass=planning)
        )
    assert assert_fully_delegated(edge, target=U55).memory.unplanned_io_bytes == 0
    memory = assert_fully_delegated(own, target=U55).memory
    assert memory.ram_bytes == memory.planned_bytes + memory.scratch_bytes + x.nbytes


@pytest.mark.real
def test_ram_needs_the_ini_file_that_a_program_names(tmp_path):
    ini = ROOT / "example_models/board.ini"
    (gone := tmp_path / "board.ini").write_bytes(ini.read_bytes())
    edge = plain_recipe.lower(
        Conv(), image(), U55, system_config="Doorbell_U55", config_ini=str(gone)
    )
    gone.unlink()
    assert assert_fully_delegated(edge, target=U55, max_pte=10**6).memory.ram_bytes is None
    with pytest.raises(DelegationSetupError, match=r"max_ram cannot be checked.*config_ini="):
        assert_fully_delegated(edge, target=U55, max_ram=10**6)
    assert assert_fully_delegated(edge, target=EthosU(U55, config_ini=ini), max_ram=10**6).budgets


def test_a_program_without_weights(check):
    result = check(nn.MaxPool2d(2, 2).eval(), image())
    assert result.memory.weight_bytes == result.estimates.flash_bytes == 0


@only_on((1, 6))
@pytest.mark.real
def test_weights_outside_the_file_pass_no_budget():
    from executorch.backends.arm.ethosu.compile_spec import VelaExternalBlockPlacements

    outside = VelaExternalBlockPlacements(weight_data="weights")
    edge = plain_recipe.lower(Conv(), image(), U55, external_block_placements=outside)
    assert assert_fully_delegated(edge, target=U55, max_ram=10**6).memory.weight_bytes is None
    with pytest.raises(DelegationSetupError, match=r"max_flash cannot be checked.*outside"):
        assert_fully_delegated(edge, target=U55, max_flash=10**6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_rams": 1}, "Did you mean 'max_ram'"),
        ({"max_ram": "1M"}, "max_ram must be a number"),
        ({"max_cycles": 1}, "max_cycles cannot be checked"),
        ({"quantized_io": "no"}, "True or False"),
        ({"target": "xnnpack", "max_sram": 1}, "cannot be measured on xnnpack"),
    ],
)
def test_what_a_finished_program_cannot_be_held_to(options, message):
    with pytest.raises(DelegationSetupError, match=message):
        assert_fully_delegated("model.pte", **{"target": U55} | options)


class BestThree(nn.Linear):
    def forward(self, x):
        return super().forward(x).topk(3).values


def test_topk_takes_its_memory_from_the_temp_allocator(check):
    memory = check(BestThree(32, 1000).eval(), torch.randn(1, 32), numerics="off").memory
    assert (memory.kernel_temp_bytes, memory.scratch_bytes < 2000) == (16_000, True)
    assert memory.ram_bytes == memory.planned_bytes + 16_000
