"""Vela takes the bus from the name of the system config. The cycles are those of the NPU's own."""

import pytest
import torch
from torch import nn

import plain_recipe
from pytest_delegation import EthosU
from pytest_delegation.backends.ethos_u.vela_config import fitting_name, with_section_renamed
from support import ROOT, flatc_found

U55 = "ethos-u55-128"
MISNAMED = {"system_config": "Doorbell_U55", "config_ini": str(ROOT / "example_models/board.ini")}
WELL_NAMED = {
    "system_config": "Ethos_U55_Doorbell",
    "config_ini": str(ROOT / "example_models/doorbell.ini"),
}


@pytest.mark.plumbing
def test_a_name_changes_no_cycles_and_the_users_bytes_are_judged(check, tmp_path):
    model, x = nn.Sequential(nn.Linear(2048, 64)).eval(), torch.randn(1, 2048)
    right = check(model, x, target=EthosU(U55, **WELL_NAMED))
    limit = right.estimates.cycles * 0.9
    misled = check(model, x, target=EthosU(U55, **MISNAMED), max_cycles=limit, artifacts=tmp_path)
    assert (misled.status, misled.estimates.cycles) == ("over_budget", right.estimates.cycles)
    assert [layer.cycles for layer in misled.layers] == [layer.cycles for layer in right.layers]
    assert misled.layers[0].weight_bytes > 100_000

    (warning,) = set(misled.warnings) - set(right.warnings)
    assert "Doorbell_U55 misleads Vela: it schedules the program for a bus of 16 bytes" in warning
    assert dict(misled.coded_warnings)["system-config-name"] == warning
    with flatc_found():
        own = plain_recipe.lower(model, x, U55, **MISNAMED).to_executorch().buffer
    assert (tmp_path / "model.pte").read_bytes() == own


@pytest.mark.parametrize(
    ("npu", "name", "fitting"),
    [
        (U55, "Ethos_U55_High_End_Embedded", None),
        (U55, "ethos_u55_board", "Ethos_U55_ethos_u55_board"),
        ("ethos-u65-256", "Camera", None),
        ("ethos-u85-256", "Ethos_U55_or_U85", "Ethos_U85_or_U85"),
    ],
)
def test_the_name_that_gives_the_npus_bus(npu, name, fitting):
    assert fitting_name({"--accelerator-config": npu, "--system-config": name}) == fitting


def test_renaming_keeps_what_inherits_and_spares_longer_names():
    def ini(*names):
        text = "[{0}]\r\n[{1}]\r\ninherit={0}\r\n[{2}]\r\ninherit={1}\r\n"
        return text.format(*(f"System_Config.{name}" for name in names)).encode()

    renamed = with_section_renamed(ini("New", "A+", "A+2"), "A+", "New")
    assert renamed == ini("New.unused", "New", "A+2")
