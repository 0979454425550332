"""A check that came to no verdict fails its test, whatever the test or `xfail` make of it."""

import os
import signal

import pytest

from pytest_delegation import DelegationSetupError
from pytest_delegation.core.errors import ToolError
from pytest_delegation.execute.child import Child, describe_exit
from tiny_models import Conv, Sorts, image

pytestmark = pytest.mark.plumbing

XFAIL = "@pytest.mark.xfail"
OUR_BUG = "This is a bug in pytest-delegation"


@pytest.mark.parametrize("marker", ["", XFAIL, f"{XFAIL}(strict=True)"])
@pytest.mark.parametrize(
    "reaction", ["pass", "pytest.skip()", "pytest.fail('no')", "pytest.xfail()", "assert False"]
)
def test_a_caught_setup_error_fails(run, marker, reaction):
    done = run(f"""
        @once
        def test_passes(delegation): delegation.check(Conv(), image())
        {marker}
        @once
        def test_hides(delegation):
            try:
                delegation.check(Conv(), image() * torch.nan)
            except DelegationSetupError:
                {reaction}
    """)
    done.result.assert_outcomes(passed=1, failed=1)
    assert done.report["verdict"] == "failed"
    assert "holds NaN" in done.case("test_hides")["message"]


@pytest.mark.parametrize("steps", ["hide(); pytest.skip()", "yield; hide()"])
def test_a_setup_error_that_a_fixture_caught_fails(run, steps):
    done = run(f"""
        @pytest.fixture
        def checked(delegation):
            def hide():
                with pytest.raises(DelegationSetupError): delegation.check(Conv(), ())
            {steps}
        @once
        def test_a(delegation, checked): delegation.check(Conv(), image())
    """)
    assert (done.result.ret, done.report["verdict"]) == (pytest.ExitCode.TESTS_FAILED, "failed")
    assert "do not fit Conv.forward" in done.output


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("delegation.check(Conv(), image(), calibraton=[])", "Did you mean 'calibration'?"),
        ("delegation.check(Conv(), image(), allow={})", "@pytest.mark.fully_delegated(allow=...)"),
        ("delegation.check(Conv(), image(), max_rom=1)", "max_ram is a key of the marker"),
        ("delegation.check(Conv(), image(), [image()])", "Give the others by name"),
        ("delegation.check(inputs=image())", "missing a required argument: 'model'"),
        ("check(Conv(), image(), 'xnnpack')", "The call of check does not fit"),
        ("assert_fully_delegated('a.pte', 'xnnpack')", "Give the others by name"),
        ("EthosU('ethos-u55-128', memory_mod='a')", "Did you mean 'memory_mode'?"),
        ("Backend('a')", "The call of Backend does not fit"),
    ],
)
def test_a_call_that_does_not_fit_is_no_expected_failure(run, call, message):
    done = run(f"{XFAIL}(strict=True)\n@once\ndef test_a(delegation): {call}")
    done.result.assert_outcomes(failed=1)
    assert message in done.cases[0]["message"]
    if call.startswith("delegation"):
        assert done.cases[0]["error"]["stage"] == "setup"


def test_data_that_cannot_be_read_is_no_expected_failure(run):
    done = run(f"""
        {XFAIL}
        @once
        def test_a(delegation):
            delegation.check(Conv(), image(), calibration=(1 / 0 for _ in "a"))
    """)
    done.result.assert_outcomes(failed=1)
    assert "ZeroDivisionError" in done.output
    assert OUR_BUG not in done.output


@pytest.mark.real
def test_a_time_out_is_no_verdict(run):
    code = f"""
        pytestmark = once
        {XFAIL}(raises=DelegationError)
        def test_expects(delegation): delegation.check(Conv(), image())
        def test_catches(delegation):
            with pytest.raises(DelegationError): delegation.check(Conv(), image())
    """
    done = run(code, "-o", "delegation_timeout=0.001")
    done.result.assert_outcomes(failed=2)
    assert all("Vela timed out" in case["message"] for case in done.cases)
    assert all(case["error"]["inconclusive"] for case in done.cases)
    assert "xfail does not excuse" in done.output


def test_pytest_timeout_in_a_check_is_no_verdict(run):
    code = f"""
        import signal
        {XFAIL}
        @once
        def test_a(delegation):
            ringing = (signal.raise_signal(signal.SIGALRM) for _ in "a")
            delegation.check(Conv(), image(), calibration=ringing)
    """
    run(code, "--timeout=300").result.assert_outcomes(failed=1)


@pytest.mark.parametrize(
    ("call", "inconclusive"),
    [
        ((signal.raise_signal, signal.SIGKILL), True),
        ((os.stat, "/no such file"), True),
        ((os.abort,), False),
        ((int, "x"), False),
    ],
)
def test_only_a_tools_own_failure_is_a_verdict(call, inconclusive):
    with pytest.raises(ToolError) as caught:
        Child(timeout=30).call("Tool", *call)
    assert caught.value.inconclusive == inconclusive


def broken(*args, **kwargs):
    raise KeyError("a slip of ours")


@pytest.mark.parametrize(
    "function",
    [
        "build.export.is_quantized",
        "build.quantize.BeforeConverting",
        "checks.accuracy.measure.measure",
        "backends.ethos_u.vela._read_summary",
        "backends.ethos_u.vela.VelaSession.note_delegate",
        "checks.placement.find_fallbacks",
        "execute.pte.kernels",
        "backends.ethos_u.tosa_runner.from_memory",
        "checks.verdict.judge",
    ],
)
def test_our_bug_is_named_with_its_traceback(check, make_session, monkeypatch, function):
    monkeypatch.setattr(f"pytest_delegation.{function}", broken)
    # A fallback must not cover it up.
    with pytest.raises(DelegationSetupError, match=rf"(?s)^{OUR_BUG}.*Traceback.*in broken"):
        check(Sorts(), image(), session=make_session())


class DropsDuplicates(Conv):
    def forward(self, x):
        return self.conv(x).unique()


def test_a_shape_that_depends_on_the_data_is_no_bug_of_ours(check):
    result = check(DropsDuplicates(), image())
    assert result.status == "fallback"
    assert "returns depends on the data" in result.warnings[-1]


def test_our_bug_in_the_child_is_named_too():
    with pytest.raises(DelegationSetupError, match=rf"(?s)^{OUR_BUG}.*in describe_exit"):
        Child(timeout=30).call("Tool", describe_exit, "no number")


@pytest.mark.real
def test_our_bug_is_neither_excused_nor_cached(run, monkeypatch):
    code = f"{XFAIL}\n@once\ndef test_a(delegation): delegation.check(Conv(), image())"
    with monkeypatch.context() as patch:
        patch.setattr("pytest_delegation.checks.placement.find_fallbacks", broken)
        (case,) = run(code).cases
    assert (case["outcome"], case["error"]["stage"]) == ("failed", "internal")
    assert case["diagnosis"].startswith("pytest-delegation crashed on Conv")
    assert "a slip of ours" in case["diagnosis"]
    (mended,) = run(None).cases
    assert (mended["status"], mended["reused"]) == ("delegated", False)


@pytest.mark.parametrize(
    ("options", "stage"),
    [
        ({"quantizer": lambda: None}, "quantize"),
        ({"transform_passes": [broken]}, "lower"),
    ],
)
def test_the_users_bug_is_not_ours(check, options, stage):
    error = check(Conv(), image(), **options).error
    assert (error.stage, error.inconclusive) == (stage, False)


@pytest.mark.parametrize("then", ["pass", "pytest.skip()", "assert False"])
@pytest.mark.parametrize(
    "swallow",
    [
        "with suppress(AssertionError): delegation.check(Sorts(), image())",
        "with ThreadPoolExecutor() as pool: pool.submit(delegation.check, Sorts(), image())",
    ],
)
def test_a_swallowed_failure_gets_a_line(run, swallow, then):
    done = run(f"""
        from concurrent.futures import ThreadPoolExecutor
        from contextlib import suppress
        pytestmark = once
        def test_swallows(delegation):
            {swallow}
            {then}
        def test_fails(delegation): delegation.check(Sorts(), image())
        {XFAIL}
        def test_expects(delegation): delegation.check(Sorts(), image())
    """)
    lines = done.output.partition("= delegation =")[2].splitlines()
    assert lines[1] == "Caught by the test: Sorts failed its check (fallback)"
    assert lines[2] == "  in test_user.py::test_swallows on ethos-u55-128: given"
    assert lines[3].startswith("delegation json report")
