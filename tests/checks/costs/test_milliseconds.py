"""Time on the NPU, and the patterns of targets with which the smallest is found."""

import json

import pytest

from pytest_delegation import DelegationSetupError, EthosU
from support import describe_failure
from tiny_models import Conv, image

U55 = "ethos-u55-128"


def test_time_follows_the_clock(check):
    model, x = Conv(), image()
    estimates = check(model, x).estimates
    assert (estimates.clock_mhz, estimates.milliseconds) == (500, estimates.cycles / 500_000)

    slow = EthosU(U55, clock_mhz=0.5)
    assert check(model, x, target=slow, max_ms=estimates.cycles / 500).passed
    result = check(model, x, target=slow, max_ms=0.25)
    assert (result.status, result.target) == ("over_budget", "ethos-u55-128-0_5MHz")
    text = describe_failure(result)
    assert f"max_ms: limit 0.25, needs {estimates.cycles / 500:.4g} milliseconds" in text
    assert "The time is Vela's estimate for the NPU alone" in text


@pytest.mark.real
@pytest.mark.plumbing
def test_the_baseline_keeps_its_format(run, pytester):
    code = """
        @marked("ethos-u55-128", layouts=["given"], max_ms=1.5)
        def test_model(delegation): delegation.check(Conv(), image())
        """
    run(code, "--delegation-baseline=b.json", "--delegation-update-baseline")
    stored = (pytester.path / "b.json").read_text()
    assert (json.loads(stored)["format"], "milliseconds" in stored) == (1, False)
    done = run(code, "--delegation-baseline=b.json", "--delegation-strict", "--delegation-html=h")
    done.result.assert_outcomes(passed=1)
    assert done.cases[0]["budgets"][0]["limit"] == 1.5
    assert "estimate for the NPU alone" in (pytester.path / "h").read_text()


@pytest.mark.parametrize("clock", [0, -1, 400e6, True, "400", float("nan")])
def test_a_bad_clock(clock):
    with pytest.raises(DelegationSetupError, match="clock_mhz is the NPU's clock in MHz"):
        EthosU(U55, clock_mhz=clock)


def test_patterns_in_the_marker(run):
    done = run(
        """
        fast = EthosU("ethos-u65-*", clock_mhz=800)
        @marked(["ethos-u55-?2*", "ethos-u55-32", fast], layouts="given")
        def test_model(delegation): ...
        """,
        *("--collect-only", "-q"),
    )
    targets = ["ethos-u55-32", U55, "ethos-u65-256-800MHz", "ethos-u65-512-800MHz"]
    assert done.result.outlines[:5] == [
        *(f"test_user.py::test_model[{target}-given]" for target in targets),
        "",
    ]
    assert "Unknown target 'ethos-u56-*'" in run('@marked("ethos-u56-*")\ndef test_a(): ...').output
