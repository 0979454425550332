"""The baseline in whole pytest runs."""

import errno
import fcntl
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest

from pytest_delegation import DelegationSetupError, check
from pytest_delegation.report.baseline.file import locked, read_baseline, write_baseline
from records import HOSTILE, Findings, Memory
from tiny_models import Conv, image

pytestmark = pytest.mark.plumbing

FILE = Path("baseline.json")
GATE = (f"--delegation-baseline={FILE}",)
UPDATE = (*GATE, "--delegation-update-baseline")
PRUNE = "--delegation-prune-baseline"
ONE = "@once\ndef test_a(delegation): delegation.check(Costly(), image())\n"
TWO = ONE + ONE.replace("test_a", "test_b")
GONE = "entries in the baseline are gone"


@pytest.fixture
def cycles(monkeypatch):
    return lambda count: monkeypatch.setenv("CYCLES", str(count))


def recorded():
    entries = read_baseline(FILE)
    return {key.test.partition("::")[2]: entry.figures.cycles for key, entry in entries.items()}


def command_in(done):
    line = next(line for line in done.cases[0]["diagnosis"].splitlines() if "  pytest " in line)
    return shlex.split(line)[1:]


@pytest.mark.real
@pytest.mark.essential
def test_a_wider_layer_regresses_until_it_is_recorded(run, monkeypatch):
    code = """
        class Net(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.stem, self.body = nn.Conv2d(3, 4, 1), nn.Conv2d(4, width, 3)
            def forward(self, x):
                x = self.stem(x)
                return self.body(x)
        @once
        def test_a(delegation):
            delegation.check(Net(int(os.environ["WIDTH"])).eval(), image(size=16))
    """
    monkeypatch.setenv("WIDTH", "4")
    run(code, *UPDATE).result.assert_outcomes(passed=1)
    monkeypatch.setenv("WIDTH", "32")
    done = run(None, *GATE)
    (case,) = done.cases
    assert (done.result.ret, case["status"]) == (pytest.ExitCode.TESTS_FAILED, "regressed")
    assert {"cycles", "ram_bytes", "pte_bytes"} <= set(case["baseline"]["worse"])
    assert f"-> {case['estimates']['cycles']:>6,}" in done.output
    assert "grew the most:\n  conv2d in body (Conv2d), test_user.py:" in case["diagnosis"]
    assert case["accuracy"]["outputs"][0]["values"] == 32 * 14 * 16
    assert [layer["module"] for layer in case["accuracy"]["layers"]][-2:] == ["stem", "body"]

    run(None, *command_in(done)).result.assert_outcomes(passed=1)
    content = FILE.read_bytes()
    assert run(None, *GATE).cases[0]["changes"] == []
    run(None, *UPDATE, "--delegation-no-cache").result.assert_outcomes(passed=1)
    assert FILE.read_bytes() == content
    assert b"/" not in content


def test_regressions_fail_and_improvements_are_reported(run, cycles):
    run(ONE, *UPDATE)
    cycles(3000)
    done = run(None, *GATE, "--delegation-artifacts=cases")
    done.result.assert_outcomes(failed=1)
    (change,) = done.cases[0]["changes"]
    assert repr(change) == "{'figure': 'cycles', 'before': 2000, 'after': 3000, 'method': None}"
    assert "2,000 -> 3,000" in next(Path("cases").glob("*/failure.txt")).read_text()
    cycles(1000)
    done = run(None, *GATE, "--delegation-strict")
    done.result.assert_outcomes(passed=1)
    assert "Better than the baseline: Cycles -50 %" in done.output
    assert recorded() == {"test_a": 2000}
    cycles(3000)
    done = run(None, *UPDATE)
    assert "Worse than the baseline: Cycles +50 %" in done.output
    assert "Baseline update: 1 changed" in done.output


def test_ini_keys_and_the_marker(run, pytester, cycles, monkeypatch):
    pytester.makeini(
        "[pytest]\ndelegation_baseline = baseline.json\ndelegation_max_regression = 60"
    )
    run(TWO.replace("@once", "@marked(max_regression=10)\n@once", 1), UPDATE[1])
    cycles(3000)
    monkeypatch.chdir(pytester.mkdir("elsewhere"))
    done = run(None, "..")
    assert [case["status"] for case in done.cases] == ["regressed", "delegated"]
    run(None, "..", "-o", "delegation_baseline=").result.assert_outcomes(passed=2)
    run(None, *command_in(done)).result.assert_outcomes(passed=1)
    run(None, "..").result.assert_outcomes(passed=2)


@pytest.mark.parametrize(
    "test",
    [
        ONE,
        f"@pytest.mark.parametrize('text', [{HOSTILE!r}])\n"
        + ONE.replace("(delegation)", "(text, delegation)"),
        "@pytest.mark.xfail\n" + ONE,
        "@once\ndef test_a(): Costly()(image())",
        "@once\ndef test_a(delegation):\n"
        "    try: delegation.check(Costly(), image())\n"
        "    except DelegationError: pass",
    ],
)
def test_a_case_without_entry_fails_with_the_command_that_records_it(run, test):
    run(ONE.replace("test_a", "test_other"), *UPDATE)
    done = run(test, *GATE, "--delegation-report")
    done.result.assert_outcomes(failed=1)
    assert "Costly has no entry in the baseline for ethos-u55-128" in done.output
    assert " NEW" in done.output
    assert done.cases[0]["estimates"]["cycles"] == 2000
    run(None, *command_in(done))
    assert run(None, *GATE).result.ret == pytest.ExitCode.OK


def test_no_failure_is_recorded(run, cycles):
    code = """
        pytestmark = once
        def test_breaks(delegation):
            delegation.check(Sorts() if "CYCLES" in os.environ else Costly(), image())
        def test_asserts(delegation):
            delegation.check(Costly(), image())
            assert "CYCLES" not in os.environ
        @marked(max_cycles=2000)
        def test_budget(delegation): delegation.check(Costly(), image())
        @pytest.mark.xfail
        def test_expected(delegation): delegation.check(Sorts(), image())
        def test_caught(delegation):
            with pytest.raises(DelegationError): delegation.check(Sorts(), image())
    """
    assert run(code, *UPDATE).result.ret == pytest.ExitCode.OK
    assert recorded().keys() == {"test_breaks", "test_asserts", "test_budget"}
    assert run(None, *GATE).result.ret == pytest.ExitCode.OK
    content = FILE.read_bytes()
    cycles(3000)
    done = run(None, *UPDATE)
    assert done.result.ret == pytest.ExitCode.TESTS_FAILED
    assert "5 failed and not recorded" in done.output
    assert FILE.read_bytes() == content


@pytest.mark.parametrize("narrowing", [("-k", "test_a"), ("test_user.py::test_a",), ("--lf",)])
def test_an_update_keeps_what_did_not_run(run, cycles, narrowing):
    run(TWO, *UPDATE)
    cycles(3000)
    run(None, *GATE, "-k", "test_a")
    done = run(None, *UPDATE, *narrowing)
    assert recorded() == {"test_a": 3000, "test_b": 2000}
    assert GONE not in done.output


def test_entries_of_layouts_that_were_left_out_are_not_gone(run):
    run(ONE.replace("once", "marked('ethos-u55-128')"), *UPDATE)
    content = FILE.read_bytes()
    done = run(None, *UPDATE, "--delegation-layouts=permute")
    assert (done.result.ret, done.report["unused_baseline"]) == (pytest.ExitCode.OK, [])
    assert FILE.read_bytes() == content


def test_an_interrupted_update_keeps_both_what_ran_and_the_rest(run, cycles):
    stop = "def test_stop():\n    if 'CYCLES' in os.environ: pytest.exit('stopped')\n"
    run(ONE + stop + ONE.replace("test_a", "test_b"), *UPDATE)
    cycles(3000)
    assert run(None, *UPDATE).report["verdict"] == "partial"
    assert recorded() == {"test_a": 3000, "test_b": 2000}


def test_an_update_keeps_what_another_run_recorded_meanwhile(run):
    run(ONE.replace("test_a", "test_other"), *UPDATE)
    FILE.rename("other.json")
    run(ONE + "def test_meanwhile(): os.rename('other.json', 'baseline.json')", *UPDATE)
    assert recorded().keys() == {"test_a", "test_other"}


def test_an_update_without_changes_leaves_a_windows_file_alone(run):
    run(ONE, *UPDATE)
    FILE.write_text(FILE.read_text(), encoding="utf-8-sig", newline="\r\n")
    content = FILE.read_bytes()
    run(None, *GATE).result.assert_outcomes(passed=1)
    assert "1 unchanged" in run(None, *UPDATE).output
    assert FILE.read_bytes() == content


def test_a_full_disk_fails_the_update_and_spares_the_file(run, cycles, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    run(ONE, *UPDATE)
    cycles(3000)
    monkeypatch.setattr("os.fsync", no_space)
    done = run(None, *UPDATE)
    assert done.result.ret == pytest.ExitCode.TESTS_FAILED
    assert "baseline.json could not be written: No space" in done.output
    assert (recorded(), list(Path().glob(".baseline*"))) == ({"test_a": 2000}, [])


def test_xdist_records_the_same_bytes_and_finds_what_is_gone(run):
    code = "pytestmark = pytest.mark.xdist_group('g')\n" + TWO.replace(
        "once", "marked('ethos-u55-128')"
    )
    run(code + ONE.replace("test_a", "test_old"), *UPDATE)
    content = FILE.read_bytes()
    run(None, *UPDATE, "-k", "test_old", "--delegation-baseline=parallel.json")
    done = run(code, *UPDATE, "-n2", "--dist=loadgroup", "--delegation-baseline=parallel.json")
    assert Path("parallel.json").read_bytes() == content
    assert [key["test"] for key in done.report["unused_baseline"]] == ["test_user.py::test_old"]


def test_only_entries_whose_tests_are_gone_are_named(run, pytester):
    header = "import pytest\nfrom tiny_models import *\n"
    header += "once = pytest.mark.fully_delegated('ethos-u55-128', layouts='given')\n"
    files = ("test_deleted", "test_emptied", "test_ignored", "test_unimportable")
    pytester.makepyfile(**dict.fromkeys(files, header + ONE))
    twice = ONE.replace("image())", "image()); delegation.check(Conv(), image())")
    names = ("test_skipped", "test_deselected", "test_renamed", "test_shorter")
    run("".join(twice.replace("test_a", name) for name in names), *UPDATE)
    content = FILE.read_bytes()

    Path("test_deleted.py").unlink()
    pytester.makepyfile(
        test_emptied="", test_unimportable="import pytest; pytest.importorskip('no')"
    )
    code = "@pytest.mark.skip\n" + twice.replace("test_a", "test_skipped")
    code += twice.replace("test_a", "test_deselected") + ONE.replace("test_a", "test_shorter")
    left_out = ("--ignore=test_ignored.py", "--deselect=test_user.py::test_deselected")
    for options in (GATE, UPDATE):
        done = run(code, *options, *left_out)
        assert done.result.ret == pytest.ExitCode.OK
        assert [key["test"] for key in done.report["unused_baseline"]] == [
            "test_deleted.py::test_a",
            "test_emptied.py::test_a",
            "test_user.py::test_renamed",
            "test_user.py::test_renamed (check 2)",
            "test_user.py::test_shorter (check 2)",
        ]
        assert GONE in done.output
        assert "  in test_deleted.py::test_a on ethos-u55-128: given" in done.output
    assert FILE.read_bytes() == content
    assert GONE not in run(None, *GATE, "-k", "shorter").output

    pruned = run(None, *UPDATE, PRUNE, *left_out)
    assert "5 removed" in pruned.output
    assert GONE not in pruned.output
    assert {key.test.partition(" ")[0] for key in read_baseline(FILE)} == {
        "test_ignored.py::test_a",
        "test_unimportable.py::test_a",
        "test_user.py::test_skipped",
        "test_user.py::test_deselected",
        "test_user.py::test_shorter",
    }


def test_only_the_update_of_a_complete_run_removes_entries(run):
    run(TWO, *UPDATE)
    content = FILE.read_bytes()
    for options in (GATE, (*UPDATE, "-k", "test_a")):
        assert run(ONE, *options, PRUNE).result.ret == pytest.ExitCode.USAGE_ERROR
    stopped = run(ONE + "def test_stop(): pytest.exit('stopped')\n", *UPDATE, PRUNE)
    assert "Nothing was removed" in stopped.output
    assert FILE.read_bytes() == content


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, GATE, "does not exist. To record it, run the same command with"),
        (None, UPDATE[1:], "needs a file: add --delegation-baseline=PATH"),
        (None, (*UPDATE, "--delegation-baseline=/proc/b.json"), "cannot write /proc"),
        (None, ("-o", "delegation_max_regression=-1"), "must be a number, 0 or more"),
        ("{", GATE, "is damaged"),
        ("{", UPDATE, "is damaged"),
        ("<<<<<<< HEAD\n", UPDATE, "merge conflict at line 1"),
        ('{"format": 3}', UPDATE, "Upgrade pytest-delegation"),
        ("{}", (*GATE, f"--delegation-html={FILE}"), "--delegation-html would overwrite"),
    ],
)
def test_refused_at_start_up(run, content, options, message):
    if content:
        FILE.write_text(content)
    done = run("raise SystemExit('collected')", *options)
    assert done.result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in done.output
    assert (FILE.read_text() if FILE.exists() else None) == content


def test_an_update_waits_for_another_and_keeps_its_entries(run, monkeypatch):
    """The other run holds the lock, and writes only once this one has asked for it."""
    run(TWO, *UPDATE, "-k", "test_a")
    theirs = read_baseline(FILE)
    FILE.unlink()
    lock, other_run = fcntl.flock, ExitStack()
    other_run.enter_context(locked(FILE))

    def lock_once_the_other_is_done(descriptor, kind):
        with pytest.raises(BlockingIOError):
            lock(descriptor, kind | fcntl.LOCK_NB)
        write_baseline(FILE, theirs)
        other_run.close()
        lock(descriptor, kind)

    monkeypatch.setattr(fcntl, "flock", lock_once_the_other_is_done)
    assert "1 added" in run(None, *UPDATE, "-k", "test_b").output
    assert recorded().keys() == {"test_a", "test_b"}


def test_a_read_only_baseline_is_read_and_not_replaced(run, cycles):
    run(ONE, *UPDATE)
    content = FILE.read_bytes()
    cycles(1000)
    late = run(f"{ONE}def test_b(): os.chmod({str(FILE)!r}, 0o444)", *UPDATE)
    early = run(ONE, *UPDATE)
    assert late.result.ret == pytest.ExitCode.TESTS_FAILED
    assert early.result.ret == pytest.ExitCode.USAGE_ERROR
    assert all("is read-only" in done.output for done in (late, early))
    assert FILE.read_bytes() == content
    run(None, *GATE).result.assert_outcomes(passed=1)


def test_help_needs_no_baseline_and_the_function_has_none(run):
    assert run(None, *GATE, "--help").result.ret == pytest.ExitCode.OK
    with pytest.raises(DelegationSetupError, match="max_regression needs a baseline"):
        check(Conv(), image(), target="ethos-u55-128", max_regression=1)


def test_finished_programs(run, pytester, monkeypatch):
    def with_ram(size):
        findings = Findings(
            delegates=1, memory=Memory(ram_bytes=size, pte_bytes=9, planned_bytes=9)
        )
        monkeypatch.setattr("pytest_delegation.run._measured", lambda build: findings)

    code = """
        def judge(file="m.pte"): assert_fully_delegated(file, target="ethos-u55-128")
        @pytest.fixture(scope="module")
        def shared(): judge()
        def test_first(shared): judge()
        @pytest.mark.parametrize("file", [os.path.abspath("m.pte")])
        def test_second(shared, file): judge(file)
        @marked("ethos-u55-128")
        def test_marked(): judge()
    """
    with_ram(500)
    done = run(code, *UPDATE)
    assert "the check is in a wider-scoped fixture" in done.output
    assert recorded().keys() == {"test_first", "test_second[m.pte]", "test_marked"}
    assert FILE.read_text().count('"ram_bytes"') == 3
    run(None, *GATE, "-k", "second").result.assert_outcomes(passed=1)
    with_ram(600)
    assert run(None, *GATE).report["summary"]["statuses"]["regressed"] == 11
    done = run(
        '@pytest.mark.xfail\ndef test_new(): assert_fully_delegated("m.pte", target="xnnpack")',
        *GATE,
    )
    done.result.assert_outcomes(failed=1)
    assert "m.pte has no entry in the baseline" in done.output
