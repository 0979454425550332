"""The terminal of a whole run: one line for what is fine, and each fault and warning once."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.plumbing

NINE = 'pytestmark = marked("ethos-u55-128")\n'
SORTS = NINE + "def test_a(delegation): delegation.check(Sorts(), image())"
COARSE = SORTS.replace("Sorts", "Coarse")
REPORT = "--delegation-report"


def section(done):
    return done.output.partition("= delegation =")[2].splitlines()[1:]


def row(done, name):
    (found,) = [line for line in section(done) if line.startswith(f"  {name} ")]
    return " ".join(found.split())


def test_ten_passing_tests_take_at_most_25_lines_in_all(run):
    tests = (
        f"def test_{n}(delegation): delegation.check(Complete(), image())\n" for n in range(10)
    )
    done = run(NINE + "".join(tests), REPORT, with_report=False)
    done.result.assert_outcomes(passed=90)
    assert len(done.result.outlines) <= 25
    figures = "2,000 40.0 dB 90 % (10 samples)"
    assert row(done, "test_7") == f"test_7 9 of 9 {figures} channels_last takes 25 % fewer cycles"
    detail = run(None, REPORT, "-v", "-k", "test_7").output
    assert "ok     " * 8 + "ok" in detail
    assert "Cheaper layout: channels_last" in detail


def test_layouts_are_named_only_where_they_differ(run):
    code = (
        SORTS
        + """
def test_c(delegation):
    delegation.check(Sorts() if "slice" in delegation.layout else Conv(), image())
"""
    )
    done = run(code, REPORT)
    assert row(done, "test_a") == "test_a 0 of 9 2,000 fallback"
    assert row(done, "test_c").endswith(
        "6 of 9 2,000 fallback: batch_slice, crop_slice, step_slice"
    )


@pytest.mark.parametrize(
    "options", [(), (REPORT,), (REPORT, "-vv"), ("-n2",), (REPORT, "--tb=line")], ids=" ".join
)
def test_a_fault_of_nine_layouts_is_told_once(run, monkeypatch, options):
    # In CI, pytest's short summary has the whole text of each failure.
    monkeypatch.setenv("CI", "true")
    done = run(SORTS, "--junitxml=r.xml", *options)
    done.result.assert_outcomes(failed=9)
    assert done.output.count("aten.sort.default") == 1
    assert "test_a on ethos-u55-128: all nine layouts" in done.output
    assert sum(line.startswith("FAILED ") for line in done.result.outlines) == 9
    in_junit = [each.text for each in ElementTree.parse("r.xml").iter("failure")]
    in_json = [case[key] for case in done.cases for key in ("diagnosis", "message")]
    assert [text.count("aten.sort.default") for text in in_junit + in_json] == [1] * 27


def test_one_case_has_its_whole_text(run):
    done = run(SORTS, "-k", "crop_slice")
    assert done.cases[0]["diagnosis"] in done.output


def test_folding_keeps_other_failures_and_what_each_case_printed(run):
    code = (
        NINE
        + """
def test_a(delegation):
    print("in", delegation.layout)
    try:
        delegation.check(Sorts(), image())
    except DelegationError:
        assert delegation.layout != "permute", "my own message"
        raise
"""
    )
    for options in ((), (REPORT,)):
        output = run(code, *options).output
        assert output.count("aten.sort.default") <= 2
        assert "AssertionError: my own message" in output
        assert "\nin step_slice\n" in output


def test_a_setup_error_of_nine_layouts_is_told_once(run):
    done = run(SORTS.replace("image()", "image(), calibrtion=1"), "-rN")
    done.result.assert_outcomes(failed=9)
    assert done.output.count("Did you mean 'calibration'") == 1


@pytest.mark.parametrize("report", [(), (REPORT,)], ids=["bare", "report"])
@pytest.mark.parametrize("option", ["-q", "--delegation-strict"])
def test_a_warning_is_told_once(run, monkeypatch, report, option):
    monkeypatch.setenv("CI", "true")
    over_budget = "\n@marked(max_cycles=1)\ndef test_b(delegation): test_a(delegation)"
    done = run(COARSE + over_budget, option, *report)
    assert " ".join(done.output.split()).count("SQNR is only 6 dB") == 1
    assert "SQNR is only 6 dB" in done.case("test_b[ethos-u55-128-permute]")["diagnosis"]


def test_an_expected_failure_takes_one_line(run):
    code = SORTS.replace("def ", "@pytest.mark.xfail(raises=DelegationError)\ndef ")
    done = run(code, REPORT, "--delegation-html=r.html")
    assert row(done, "test_a") == "test_a 0 of 9 2,000 xfail (fallback)"
    assert "aten.sort" not in done.output
    assert "aten.sort" in Path("r.html").read_text()
    assert run(None, REPORT, "-v").output.count("aten.sort.default") == 1
