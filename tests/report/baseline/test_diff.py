"""`pytest-delegation diff`. The reports in `stored/` are real ones, of the first release."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

from pytest_delegation.report.json import render
from records import HOSTILE, Memory, Numerics, against, costing, entry, fallback, run_of
from support import ROOT

ON_1_1, ON_1_6 = (ROOT / f"tests/stored/report-executorch-{v}.json" for v in ("1.1.0", "1.6.0"))


@pytest.fixture
def diff(pytester, capsys, run_command):
    """Each side is a file, a run or an entry."""

    def as_file(side, name):
        if isinstance(side, str | Path):
            return str(side)
        Path(name).write_text(render(side if hasattr(side, "entries") else run_of(side)))
        return name

    def diff(old, new, *options):
        capsys.readouterr()
        done = run_command("diff", as_file(old, "old.json"), as_file(new, "new.json"), *options)
        return SimpleNamespace(**vars(done), words=" ".join(done.out.split()))

    return diff


def test_a_narrowed_run_is_named(diff):
    done = diff(entry(), run_of(entry(), narrowed_to=("given",)))
    assert (done.status, "narrowed by --delegation-layouts=given" in done.words) == (0, True)


def test_what_an_upgrade_changed(diff):
    upgrade, downgrade = diff(ON_1_1, ON_1_6), diff(ON_1_6, ON_1_1)
    assert (upgrade.status, downgrade.status) == (0, 1)
    for text in (
        "Delegation diff: no regression 4 cases: 4 better",
        "executorch 1.1.0 -> 1.6.0",
        "test_models.py::test_encoder on ethos-u85-256: given Cycles 5,548 -> 4,016 -28 % better",
        "SQNR 38.1 dB -> 38.3 dB +0.2 dB",
        "Status: fallback -> delegated Fewer on the CPU: aten.as_strided_copy, aten.mean",
    ):
        assert text in upgrade.words
    assert "4 cases got worse" in downgrade.words
    assert "Status: delegated -> error Why: In stage lower: Vela failed" in downgrade.words
    assert diff(ON_1_1, ON_1_1).words.startswith("Delegation diff: no regression 4 cases: 4 unch")


def test_a_report_of_today_is_compared_as_the_first_release_measured(diff):
    today = costing(
        nodeid="test_models.py::test_encoder[ethos-u85-256-given]",
        target="ethos-u85-256",
        memory=Memory(ram_bytes=9, pte_bytes=9, planned_bytes=9, sram_weight_bytes=2752),
        numerics=Numerics(
            runner="tosa", matches=True, max_steps=0, limit_steps=1, sqnr_db=38.3, comparisons=()
        ),
    )
    same = replace(today.estimates, cycles=4016, sram_bytes=1792 + 2752, flash_bytes=2752)
    done = diff(ON_1_6, replace(today, estimates=same))
    assert done.status == 0
    assert "3 only in the old file, 1 unchanged" in done.words
    assert "Not compared where only one file has it: RAM, .pte" in done.words


def test_baselines_and_reports_in_any_pairing(run, diff, monkeypatch):
    code = '@marked("ethos-u55-128")\ndef test_a(delegation): delegation.check(Costly(), image())'
    run(code, "--delegation-baseline=b1.json", "--delegation-update-baseline")
    monkeypatch.setenv("CYCLES", "3000")
    run(None, "--delegation-baseline=b2.json", "--delegation-update-baseline")
    run(None, "--delegation-baseline=b1.json")
    done = diff("b1.json", "b2.json")
    assert done.status == 1
    assert done.out.count("2,000 -> 3,000") == 1
    assert "ethos-u55-128: channels_last Cycles 1,500 -> 2,500 +67 %" in done.words
    assert diff("b1.json", "report.json").out == done.out
    assert "9 cases: 9 unchanged" in diff("report.json", "b2.json").out
    assert diff("b1.json", "b2.json", "--max-regression", "70").status == 0


UNCHECKED = {"status": "not_checked", "delegates": None}


@pytest.mark.parametrize(
    ("old", "new", "status", "text"),
    [
        (costing(), costing(cycles=2050), 0, "Changed within the limit"),
        (costing(), costing(cycles=2500), 1, "Grew: conv2d in stem (cycles 1,900 -> 2,400)"),
        (costing(), against(None, costing()), 0, "2 unchanged"),
        (entry(), fallback(), 1, "More on the CPU: aten.sort"),
        (fallback(), fallback(delegates=2), 1, "Delegates 1 -> 2"),
        (fallback(estimates=costing().estimates), costing(cycles=9000), 0, "1 better"),
        (fallback(), entry(status="mismatch"), 0, "1 failing in another way"),
        (entry(), entry(status="a_later_status"), 1, "delegated -> a_later_status"),
        (entry(), entry(**UNCHECKED, outcome="failed"), 1, "delegated -> not_checked"),
        (entry(), entry(**UNCHECKED, outcome="skipped"), 0, "1 only in the old file"),
        (entry(), fallback("test_new"), 0, "test_new on ethos-u55-128: given Status: fallback"),
    ],
)
def test_what_counts_as_a_regression(diff, old, new, status, text):
    done = diff(run_of(entry("test_same"), old), run_of(entry("test_same"), new))
    assert done.status == status
    assert text in done.words


def test_markdown_keeps_users_text_as_text(diff):
    runs = [
        run_of(costing(HOSTILE, cycles=cycles, text=HOSTILE), versions={"torch": version})
        for cycles, version in ((2000, "1"), (3000, HOSTILE))
    ]
    assert diff(*runs, "--markdown=new/d.md").out.startswith("Delegation diff: 1 case got worse")
    text = Path("new/d.md").read_text()
    assert diff(*runs, "--markdown=-").out == text
    page = BeautifulSoup(MarkdownIt().enable("table").render(text), "html.parser")
    assert [cell.get_text() for cell in page.find_all("td")] == [
        "Cycles",
        "2,000",
        "3,000",
        "+50 %",
    ]
    assert [bold.get_text() for bold in page.find_all(["strong", "script"])] == ["+50 %"]
    assert page.get_text().count(HOSTILE) == 3


@pytest.mark.parametrize(
    ("new", "options", "message"),
    [
        ("missing.json", (), "Cannot read missing.json: No such file"),
        (ROOT / "pyproject.toml", (), "is damaged"),
        (entry("test_other"), (), "no case in common, so nothing was compared"),
        (run_of(complete=False), (), "no case in common"),
        (run_of(entry(), complete=False), (), "new.json is partial"),
        (entry(), ("--markdown=old.json",), "--markdown would overwrite old.json"),
        (entry(), ("--markdown=/dev/full",), "cannot write /dev/full (No space"),
        (entry(), ("--max-regression=-1",), "must be a number, 0 or more"),
        (entry(), ("--json=old.json",), "unrecognized arguments"),
    ],
)
def test_misuse(diff, new, options, message):
    done = diff(entry(), new, *options)
    assert done.status == 2
    assert message in done.err
    assert Path("old.json").read_text() == render(run_of(entry()))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"schema": 2}, "Upgrade pytest-delegation"),
        ({"cases": [{}]}, "is damaged"),
        ({"cases": None}, "is damaged"),
    ],
)
def test_a_damaged_or_newer_report(diff, edit, message):
    Path("edited.json").write_text(json.dumps(json.loads(ON_1_6.read_text()) | edit))
    done = diff(ON_1_1, "edited.json")
    assert (done.status, message in done.err) == (2, True)


def test_it_needs_no_torch():
    absent = "import sys; sys.modules.update(torch=None, executorch=None, numpy=None, pytest=None)"
    script = f"{absent}; from pytest_delegation.cli import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", script, "diff", ON_1_1, ON_1_6], capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_markdown_replaces_only_an_earlier_diff(diff):
    for new in (costing(cycles=9000), costing(), costing()):
        assert diff(costing(), new, "--markdown=out/diff.md").err == ""
    assert Path("out/diff.md").read_text().startswith("## Delegation diff: no regression")
    Path("README.md").write_text("# Ours")
    done = diff(costing(), costing(), "--markdown", "README.md")
    assert (done.status, Path("README.md").read_text()) == (2, "# Ours")
    assert "which is no diff report" in done.err


@pytest.mark.parametrize("has_names", [True, False], ids=["today", "earlier release"])
def test_a_test_whose_id_holds_an_absolute_path(run, diff, monkeypatch, has_names):
    code = """
        @once
        @pytest.mark.parametrize("size, file", [(2, os.path.abspath("models/a.pt"))])
        def test_a(delegation, size, file): delegation.check(Costly(), image())
        @once
        def test_b(delegation): delegation.check(Conv(), image())
    """
    run(code, "--delegation-baseline=baseline.json", "--delegation-update-baseline")
    Path("report.json").rename("before.json")
    monkeypatch.setenv("CYCLES", "9000")
    report = run(None).report
    assert report["cases"][0]["name"] == "test_user.py::test_a[2-models/a.pt]"
    if not has_names:
        for case in report["cases"]:
            del case["name"]
        Path("report.json").write_text(json.dumps(report))
    for old in ("baseline.json", "before.json"):
        done = diff(old, "report.json")
        assert (done.status, "2 cases: 1 worse, 1 unchanged" in done.out) == (1, True)
