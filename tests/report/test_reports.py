"""Reports of whole pytest runs."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from records import HOSTILE
from support import ROOT

pytestmark = pytest.mark.plumbing

MIXED = f"""
    from small_models import FlattensWithView
    pytestmark = once
    @pytest.mark.parametrize("text", [{HOSTILE!r}])
    def test_passes(delegation, text): delegation.check(Conv(), image())
    def test_fallback(delegation): delegation.check(Sorts(), image())
    def test_mismatch(delegation): delegation.check(Miscompiled(), image())
    def test_error(delegation): delegation.check(FlattensWithView(), image())
    @pytest.mark.xfail(raises=DelegationError, strict=True)
    def test_expected(delegation): delegation.check(Sorts(), image())
    @pytest.mark.skip(reason="not today")
    def test_skipped(delegation): pass
    @pytest.fixture
    def broken(): raise OSError("no data")
    def test_broken_fixture(delegation, broken): pass
    @pytest.fixture
    def untidy(): yield; raise OSError("in teardown")
    def test_teardown(delegation, untidy): delegation.check(Conv(), image())
"""
COUNTS = [
    "8 cases: 2 delegated, 1 mismatch, 2 fallback, 1 error, 2 not_checked",
    "Outcomes: 1 passed, 5 failed, 1 xfailed, 1 skipped",
]
FILES = ("--delegation-markdown=new/r.md", "--delegation-html=new/r.html", "--junitxml=r.xml")


def test_every_format_agrees_with_and_without_xdist(run, pytester):
    contents = []
    for options in ((), ("-n", "2")):
        done = run(MIXED, "--delegation-report", "--delegation-no-cache", *FILES, *options)
        assert done.result.ret == pytest.ExitCode.TESTS_FAILED
        terminal = done.output.partition("= delegation =")[2].partition("delegation json")[0]
        files = [(pytester.path / name).read_text() for name in ("new/r.md", "new/r.html")]
        for text in (terminal, *files, str(done.report["summary"])):
            assert all(line in text for line in COUNTS)
        contents.append((terminal, *files, done.report))

        junit = {}
        for case in ElementTree.parse(pytester.path / "r.xml").iter("testcase"):
            properties = {p.get("name"): p.get("value") for p in case.iter("property")}
            junit[f"test_user.py::{case.get('name')}"] = properties, case.findtext("failure")
        statuses = {
            name: properties["delegation_status"] for name, (properties, _) in junit.items()
        }
        assert statuses == {case["nodeid"]: case["status"] for case in done.cases}
        properties, failure = junit["test_user.py::test_fallback[ethos-u55-128-given]"]
        assert properties["delegation_target"] == "ethos-u55-128"
        assert properties["delegation_layout"] == "given"
        assert properties["delegation_cpu_ops"] == "aten.sort.default"
        assert failure.strip() == done.case("test_fallback")["diagnosis"]
    for serial, parallel in zip(*contents, strict=True):
        assert serial == parallel
    assert done.report["complete"] is True


def test_cases_whose_worker_died(run, pytester):
    pytester.makepyfile("""
        import os, pytest
        from pytest_delegation import Backend
        marked = pytest.mark.fully_delegated("ethos-u55-128", layouts="step_slice")
        @pytest.fixture
        def deadly(): os._exit(1)
        @marked
        def test_in_body(delegation): os._exit(1)
        @marked
        def test_in_fixture(delegation, deadly): pass
        @pytest.mark.fully_delegated(Backend("core-ml.7", partitioner=list), layouts="given")
        @pytest.mark.parametrize("size", ["extra-large"])
        def test_of_a_backend(delegation, deadly, size): pass
    """)
    done = run(None, "-n", "2")
    assert [(c["target"], c["layout"], c["status"], c["outcome"]) for c in done.cases] == [
        ("ethos-u55-128", "step_slice", "not_checked", "failed"),
        ("ethos-u55-128", "step_slice", "not_checked", "failed"),
        ("core-ml.7", "given", "not_checked", "failed"),
    ]
    assert "crashed" in done.cases[0]["message"]
    assert (done.report["verdict"], done.report["complete"]) == ("failed", True)


def test_a_worker_that_died_in_an_unmarked_test_leaves_the_run_partial(run, pytester):
    pytester.makepyfile("""
        import os, pytest
        @pytest.mark.parametrize("name", ["xnnpack-given"])
        def test_shipped_file(name): os._exit(1)
    """)
    report = run(None, "-n", "1").report
    assert (report["verdict"], report["complete"], report["cases"]) == ("partial", False, [])


def test_run_stopped_at_the_first_failure_is_partial(run):
    done = run('@marked("ethos-u55-128")\ndef test_a(): assert False', "-x")
    assert (done.report["complete"], len(done.cases)) == (False, 1)


@pytest.mark.parametrize("flag", ["markdown", "html", "json", "artifacts"])
@pytest.mark.parametrize("path", ["test_user.py/report", "/proc/report"])
def test_unwritable_path_is_refused_at_start(run, flag, path):
    done = run("raise SystemExit('collected')", f"--delegation-{flag}={path}")
    assert done.result.ret == pytest.ExitCode.USAGE_ERROR
    assert f"--delegation-{flag}: cannot write" in done.output


@pytest.mark.real
def test_warnings_show_without_any_flag_and_do_not_break_w_error(run):
    code = """
        @once
        def test_a(delegation): delegation.check(Conv(), image(), calibration=image() * 0)
    """
    done = run(code, "-W", "error")
    done.result.assert_outcomes(passed=1)
    assert "SQNR is only" in done.output


PASSING = "@once\ndef test_a(delegation): delegation.check(Conv(), image())"


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("conftest.py", "import no_such_module"),
        ("conftest.py", "def pytest_configure(): raise ValueError"),
        ("pytest.ini", "[pytest]\ndelegation_tolerance = tight"),
        ("pytest.ini", "[pytest]\naddopts = --no-such-flag"),
    ],
)
def test_an_earlier_pass_does_not_survive_a_run_that_cannot_start(run, pytester, file, text):
    assert run(PASSING, *FILES).report["verdict"] == "passed"
    (pytester.path / file).write_text(text)
    done = run(None, *FILES)
    assert done.result.ret != pytest.ExitCode.OK
    assert done.report["verdict"] == "partial"
    for name in ("new/r.md", "new/r.html"):
        assert "Delegation: partial" in (pytester.path / name).read_text()


def test_a_run_that_does_not_start_spares_other_files_and_help_spares_all(run, pytester):
    run(PASSING)
    assert run(None, "--help").report["verdict"] == "passed"
    run(None, "--delegation-markdown", "test_user.py", "--no-such-flag")
    assert "def test_a" in (pytester.path / "test_user.py").read_text()


USERS_FILES = {
    "test_models.py": b"def test_b(): pass",
    "model.pte": b"\x1c\x00\x00\x00ET12\xff",
    "baseline.json": (ROOT / "tests/stored/baseline-format-1.json").read_bytes(),
    "index.html": b'<!DOCTYPE html>\n<html lang="en">\n<head>\n<title>Delegation: a guide</title>',
    "notes.md": b"## Delegation: what we learned\n",
    "settings.json": b'{\n "schema": 1,\n "complete": true,\n "name": "ours"}',
    "spaced.txt": b" " * 5000 + b"text",
}


@pytest.mark.parametrize("flag", ["markdown", "html", "json"])
def test_a_report_replaces_no_file_of_the_users(run, flag):
    for name, content in USERS_FILES.items():
        Path(name).write_bytes(content)
        done = run(PASSING, f"--delegation-{flag}", name, "--co")
        assert done.result.ret == pytest.ExitCode.USAGE_ERROR
        assert f"{name}, which is no {flag} report" in done.output
        assert Path(name).read_bytes() == content


def test_a_report_replaces_an_empty_file_or_an_earlier_one_of_its_format(run):
    Path("report.json").write_bytes(
        (ROOT / "tests/stored/report-executorch-1.1.0.json").read_bytes()
    )
    Path("new").mkdir()
    Path("new/r.md").touch()
    assert len(run(PASSING, *FILES).cases) == 1
    for file in map(Path, ("report.json", "new/r.md", "new/r.html")):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert run(PASSING.replace("Conv", "Sorts"), *FILES).report["verdict"] == "failed"
    assert "Delegation: failed" in Path("new/r.md").read_text()
    assert "Delegation: failed" in Path("new/r.html").read_text()
    assert "which is no html report" in run(None, "--delegation-html=new/r.md").output


def test_a_file_that_the_run_itself_made_is_not_replaced(run):
    done = run(f"{PASSING}; open('r.md', 'w').write('results')", "--delegation-markdown=r.md")
    assert (done.result.ret, Path("r.md").read_text()) == (pytest.ExitCode.TESTS_FAILED, "results")
    assert "it holds something else than our markdown report" in done.output


def test_the_step_summary_keeps_what_others_wrote(run, monkeypatch):
    summary = Path("step_summary_1").absolute()
    summary.write_text("# Nightly")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    run(PASSING, f"--delegation-markdown={summary}")
    run(PASSING.replace("Conv", "Sorts"), f"--delegation-markdown={summary.name}")
    headings = re.findall("^##? .*", summary.read_text(), re.MULTILINE)
    assert headings == ["# Nightly", "## Delegation: passed", "## Delegation: failed"]


def test_a_stream_that_leads_to_a_file_is_appended_to(run):
    with Path("log").open("a") as log:
        print("before", file=log, flush=True)
        run(PASSING, f"--delegation-markdown=/dev/fd/{log.fileno()}")
    assert Path("log").read_text().startswith("before\n\n## Delegation: passed")


@pytest.mark.parametrize("model", ["Conv", "Sorts"])
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--delegation-markdown", "markdown report could not be written to /dev/full: No space"),
        ("--junitxml", "JUnit XML report could not be written: No space"),
    ],
)
def test_a_full_disk_under_one_report(run, pytester, flag, message, model):
    done = run(PASSING.replace("Conv", model), f"{flag}=/dev/full", "--delegation-html=r.html")
    assert done.result.ret == pytest.ExitCode.TESTS_FAILED
    assert message in done.output
    assert ("Sorts is not fully delegated" in done.output) == (model == "Sorts")
    assert len(done.cases) == 1
    assert "1 case" in (pytester.path / "r.html").read_text()


def test_a_full_disk_under_the_artifacts(run, monkeypatch):
    monkeypatch.setattr(Path, "write_bytes", fails_on_failure_txt)
    done = run(PASSING.replace("Conv", "Sorts"), "--delegation-artifacts=cases")
    done.result.assert_outcomes(failed=1)
    assert "The artifacts could not be written" in done.output
    assert "Sorts is not fully delegated" in done.output


def fails_on_failure_txt(file, content, write=Path.write_bytes):
    return write(Path("/dev/full") if file.name == "failure.txt" else file, content)
