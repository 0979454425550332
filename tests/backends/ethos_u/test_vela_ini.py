"""A board's ini file is refused where Vela would ignore, misread or crash on a part of it."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from pytest_delegation import DelegationSetupError, EthosU
from pytest_delegation.backends import resolve_target
from pytest_delegation.execute.child import Child
from support import ROOT

CLEAN = (ROOT / "example_models/board.ini").read_text()
SCALE = "OffChipFlash_clock_scale=0.1"
BASE = CLEAN.replace("Doorbell_U55", "Base").replace("=0.1", "=1.0")
OURS = "[System_Config.Doorbell_U55]\n"
INHERIT = "inherit=System_Config.Base\n"
SECTIONS = {"system_config": "Doorbell_U55", "memory_mode": "Shared_Sram"}
edited = CLEAN.replace

HARMLESS = {
    "CRLF": edited("\n", "\r\n"),
    "spaces": edited("=", " = ").rstrip(),
    "a comment in UTF-8": edited("; A", "; 64 µs, ä"),
    "# at the end": f"{CLEAN}# the end\n",
    "a comment behind a header": edited("U55]", "U55] ; ours"),
    "letter case of Python's key": edited("core_clock", "Core_Clock"),
    "a memory on no port": edited(SCALE, f"{SCALE}\nDram_clock_scale=1.0"),
    "a slip in another board": f"[System_Config.Other]\nSram_clockscale: 1\n{CLEAN}",
    "inherit": BASE + OURS + INHERIT + SCALE,
}
# The text, the line at fault, and the cause.
HARMFUL = {
    "misspelt": (edited("Flash_clock_scale", "Flash_clockscale"), 10, "'OffChipFlash_clock_scale'"),
    "key in lower case": (edited(SCALE, SCALE.lower()), 10, "'OffChipFlash_clock_scale'"),
    "value in capitals": (edited("=Sram", "=SRAM"), 4, "Did you mean 'Sram'"),
    "colon": (edited(SCALE, SCALE.replace("=", ": ")), 10, "Write key=value"),
    "no-break space": (edited(SCALE, SCALE.replace("=", "\xa0=")), 10, "plain spaces"),
    "inline comment": (edited(SCALE, f"{SCALE} ; slow"), 10, "its own line"),
    "comment with #": (edited("; A", "# A"), 1, "Begin it with ;"),
    "decimal comma": (edited("0.1", "0,1"), 10, "decimal point"),
    "unit": (f"{CLEAN}arena_cache_size=384KB", 19, "whole number"),
    "indented": (edited(SCALE, f"  {SCALE}"), 9, "Do not indent"),
    "twice": (edited(SCALE, f"{SCALE}\n{SCALE}"), 11, "given before"),
    "no value": (edited(SCALE, "slow"), 10, "Write key=value"),
    "BOM": (f"\ufeff{CLEAN}", 1, "without a BOM"),
    "Latin-1": (edited(SCALE, f"; \udcb5s\n{SCALE}"), 10, "not ASCII"),
    "under DEFAULT": (f"[DEFAULT]\n{SCALE}\n{edited(SCALE, '')}", 2, "DEFAULT"),
    "inherit last": (f"{BASE}{OURS}{SCALE}\n{INHERIT}", 21, "first key"),
    "inherit from below": (OURS + INHERIT + BASE, 2, "above this section"),
    "no area": (edited("cache_mem_area=Axi0", ""), 15, "needs cache_mem_area"),
    "memory without keys": (edited("=OffChipFlash", "=Dram"), 5, "Add Dram_clock_scale"),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, name="board.ini"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode(errors="surrogateescape"))
    return name


def require_ready(config_ini, **sections):
    board = EthosU("ethos-u55-128", config_ini=config_ini, **(SECTIONS | sections))
    resolve_target(board).require_ready(Child(timeout=30))


@pytest.mark.parametrize("name", HARMFUL)
def test_a_slip_is_refused_with_its_line_and_cause(name):
    text, line, cause = HARMFUL[name]
    with pytest.raises(DelegationSetupError, match=rf"board\.ini:{line}: .*{cause}"):
        require_ready(saved(text))


def test_velas_own_rules_are_setup_errors():
    with pytest.raises(DelegationSetupError, match=r"board\.ini: .*cache_mem_area=OffChipFlash"):
        require_ready(saved(edited("cache_mem_area=Axi0", "cache_mem_area=Axi1")))


@pytest.mark.parametrize("section", SECTIONS)
def test_internal_default_is_refused(section):
    with pytest.raises(DelegationSetupError, match=f"Vela refuses {section}='internal-default'"):
        require_ready(saved(CLEAN), **{section: "internal-default"})


@pytest.fixture
def velas_cycles(check, tmp_path):
    """What the real Vela makes of an ini file, on a layer that waits for the flash."""
    check(nn.Linear(256, 64).eval(), torch.randn(1, 256), artifacts=tmp_path / "case")

    def velas_cycles(ini):
        command = [sys.executable, "-m", "ethosu.vela", "case/delegate_0.tosa", f"--config={ini}"]
        command += ["--accelerator-config=ethos-u55-128", "--output-format=raw"]
        command += [f"--{key.replace('_', '-')}={name}" for key, name in SECTIONS.items()]
        if subprocess.run(command, capture_output=True).returncode:
            return None
        (summary,) = Path("output").glob("*_summary_*.csv")
        return next(csv.DictReader(summary.read_text().splitlines()))["cycles_total"]

    return velas_cycles


def test_the_real_vela_agrees(velas_cycles):
    clean = velas_cycles(saved(CLEAN))
    assert clean
    for name, text in HARMLESS.items():
        require_ready(saved(text))
        assert velas_cycles("board.ini") == clean, name
    for name, (text, _, _) in HARMFUL.items():
        assert velas_cycles(saved(text)) != clean, name


def test_a_path_is_found_where_vela_finds_it(velas_cycles):
    saved(CLEAN, "configs/board.ini")
    assert velas_cycles("configs/board.ini") is None
    for spelling in ("configs/board.ini", Path("./configs/board.ini")):
        with pytest.raises(DelegationSetupError, match=r'the string "\./configs/board\.ini"'):
            require_ready(spelling)
    assert velas_cycles("./configs/board.ini")
    require_ready("./configs/board.ini")

    require_ready("Arm/vela.ini", system_config="Ethos_U55_High_End_Embedded")
    with pytest.raises(DelegationSetupError, match="does not exist"):
        require_ready("./Arm/vela.ini")
