"""`--delegation-strict`, `ignore_warnings`, and the default for `min_sqnr` in the ini file."""

from pathlib import Path

import pytest

COARSE = """
    @once
    def test_a(delegation): delegation.check(Coarse(), image())
    @once
    def test_b(delegation): delegation.check(Conv(), image())
"""


@pytest.mark.parametrize("option", ["--delegation-strict", "-odelegation_strict=true"])
def test_a_warning_fails_its_case(run, option):
    run(COARSE).result.assert_outcomes(passed=2)
    done = run(None, option)
    done.result.assert_outcomes(passed=1, failed=1)
    assert done.report["verdict"] == "failed"
    assert "SQNR is only 6 dB" in done.case("test_a")["diagnosis"]
    assert "a warning fails its case" in done.output


@pytest.mark.parametrize(
    ("keys", "option"),
    [
        ('ignore_warnings=["poor-sqnr", "zero-buffer"]', "-q"),
        ('ignore_warnings="poor-sqnr"', "-odelegation_ignore_warnings=zero-buffer"),
        ("", "-odelegation_ignore_warnings=zero-buffer,poor-sqnr"),
        ("", "--delegation-ignore-warnings=poor-sqnr"),
    ],
)
def test_an_accepted_warning_fails_nothing_and_is_still_listed(run, keys, option):
    code = COARSE.replace("@once", f"@once\n    @marked({keys})")
    done = run(code, "--delegation-strict", option, "--delegation-markdown=r.md")
    done.result.assert_outcomes(passed=2)
    assert done.case("test_a")["warning_codes"] == ["poor-sqnr"]
    for text in (" ".join(done.output.split()), Path("r.md").read_text()):
        assert text.count("[poor-sqnr] (accepted)") == 1


@pytest.mark.parametrize("codes", ['["zero-buffer"]', "[]"])
def test_the_marker_can_accept_less_than_the_ini_file(run, codes):
    code = COARSE.replace("@once", f"@once\n    @marked(ignore_warnings={codes})")
    done = run(code, "--delegation-strict", "-odelegation_ignore_warnings=poor-sqnr")
    done.result.assert_outcomes(passed=1, failed=1)


def test_an_unknown_code_is_refused_with_the_nearest(run):
    done = run(COARSE, "-odelegation_ignore_warnings=system_config_name")
    assert done.result.ret == pytest.ExitCode.USAGE_ERROR
    assert "Did you mean 'system-config-name'" in done.output


def test_a_run_that_checks_nothing_fails(run):
    code = """
        def test_plain(): pass
        @once
        @pytest.mark.skip
        def test_a(delegation): pass
    """
    assert run(code).result.ret == 0
    done = run(None, "--delegation-strict")
    assert done.result.ret == 1
    assert "Nothing was checked" in done.output
    assert run(None, "--delegation-strict", "--collect-only").result.ret == 0


@pytest.mark.parametrize(
    ("value", "status"), [("20", "degraded"), ("0", "delegated"), ("off", "delegated")]
)
def test_min_sqnr_in_the_ini_file(run, pytester, value, status):
    pytester.makeini(f"[pytest]\ndelegation_min_sqnr = {value}")
    done = run(COARSE, "--delegation-report", "-v")
    assert (done.case("test_a")["status"], done.case("test_a")["warnings"]) == (status, [])
    assert ("LOSSY" in done.output) == (status == "degraded")


@pytest.mark.skipif(pytest.version_tuple < (9, 2), reason="older ones take only a string")
@pytest.mark.parametrize(("value", "status"), [("20", "degraded"), ('"off"', "delegated")])
def test_min_sqnr_in_toml(run, pytester, value, status):
    pytester.makepyprojecttoml(f"[tool.pytest]\ndelegation_min_sqnr = {value}")
    assert run(COARSE).case("test_a")["status"] == status


def test_a_bad_min_sqnr_stops_the_run(run):
    done = run(COARSE, "-odelegation_min_sqnr=high")
    assert done.result.ret == pytest.ExitCode.USAGE_ERROR
    assert "delegation_min_sqnr" in done.output
