"""A failure is told before its search, and outlasts whatever ends that. Findings are ready-made."""

import json
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

import pytest_delegation
import ready_findings
from pytest_delegation.api import RunningTest
from support import main
from tiny_models import Sorts, image

pytestmark = pytest.mark.plumbing

HEADLINE = "Sorts is not fully delegated to ethos-u55-128"
SEARCH = """
import json, os, pathlib, signal, time
import pytest
from pytest_delegation.report import progress
progress.QUICK_SECONDS = 0

def search(failed, budget):
    # Under xdist, it is another process that writes the report.
    while '"fallback"' not in pathlib.Path("report.json").read_text():
        time.sleep(0.01)
    {ending}

@pytest.fixture(autouse=True)
def with_this_search(monkeypatch):
    monkeypatch.setattr("pytest_delegation.diagnose.failure.FailedCase.exported", True)
    monkeypatch.setattr("pytest_delegation.diagnose.find_fixes", search)
"""
TESTS = """
    @once
    def test_before(delegation): delegation.check(Conv(), image())
    @once
    def test_it(delegation): delegation.check(Sorts(), image())
    @once
    def test_after(delegation): delegation.check(Conv(), image())
"""
OPTIONS = ("--delegation-fixes=on", "--delegation-progress=on", "--timeout=300")


@pytest.mark.parametrize(
    ("ending", "status", "last"),
    [
        ("raise KeyboardInterrupt", pytest.ExitCode.INTERRUPTED, []),
        ("signal.raise_signal(signal.SIGALRM)", pytest.ExitCode.TESTS_FAILED, ["delegated"]),
    ],
    ids=["Ctrl-C", "pytest-timeout"],
)
def test_a_stopped_search_loses_only_the_fix(run, pytester, ending, status, last):
    pytester.makeconftest(SEARCH.format(ending=ending))
    done = run(TESTS, *OPTIONS, "--junitxml=junit.xml")
    assert [case["status"] for case in done.cases] == ["delegated", "fallback", *last]
    assert done.result.ret == status
    assert done.output.index("The search for a fix begins") < done.output.index("was stopped")
    assert HEADLINE in (pytester.path / "junit.xml").read_text()


@pytest.mark.parametrize("workers", [[], ["-n1"]], ids=["alone", "xdist"])
def test_a_killed_search_leaves_the_failure_in_the_log_and_the_reports(run, pytester, workers):
    pytester.makeconftest(SEARCH.format(ending="os.kill(os.getpid(), signal.SIGKILL)"))
    files = ("--delegation-html=report.html", "--delegation-markdown=report.md")
    done = run(TESTS, *OPTIONS, *files, "-k", "test_it", *workers, separately=True)
    assert done.result.ret != 0
    assert (done.case("test_it")["status"], done.report["verdict"] != "passed") == (
        "fallback",
        True,
    )
    assert f"test_it[ethos-u55-128-given]\n{HEADLINE}" in done.output
    assert HEADLINE in (pytester.path / "report.md").read_text()
    assert (
        HEADLINE in BeautifulSoup((pytester.path / "report.html").read_text(), "html.parser").text
    )


@pytest.fixture
def ctrl_c_in_the_search(monkeypatch, tmp_path):
    """The list gets the report as it was just then."""
    reports = []

    def search(failed, budget):
        reports.extend(json.loads(file.read_text()) for file in tmp_path.glob("*.json"))
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ready_findings.SEAM, ready_findings.as_lookup(ready_findings.findings_for))
    monkeypatch.setattr("pytest_delegation.diagnose.failure.FailedCase.exported", True)
    monkeypatch.setattr("pytest_delegation.diagnose.find_fixes", search)
    monkeypatch.setattr("pytest_delegation.report.progress.QUICK_SECONDS", 0)
    return reports


def test_the_command(ctrl_c_in_the_search, capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("sorts.py").write_text("from tiny_models import *\ndef it(): return Sorts(), image()")
    assert main(["check", "sorts.py:it", "--target=ethos-u55-128", "--json=report.json"]) == 130
    for report in (*ctrl_c_in_the_search, json.loads(Path("report.json").read_text())):
        assert ([c["status"] for c in report["cases"]], report["complete"]) == (["fallback"], False)
    printed = capsys.readouterr()
    assert (HEADLINE in printed.err, HEADLINE in printed.out) == (True, True)


def test_the_function(ctrl_c_in_the_search, caplog, monkeypatch):
    # Inside a test, the function would show its progress as the test's own run does.
    monkeypatch.setattr("pytest_delegation.api.running_test", RunningTest)
    with pytest.raises(KeyboardInterrupt) as raised:
        pytest_delegation.check(Sorts(), image(), target="ethos-u55-128")
    assert HEADLINE in raised.value.__notes__[0]
    assert [(each.name, each.levelname) for each in caplog.records] == [
        ("pytest_delegation", "WARNING")
    ]
    assert HEADLINE in caplog.text
