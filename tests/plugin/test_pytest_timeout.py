"""pytest-timeout stops one test and spoils no other.

Each test sends the alarm itself at the moment that matters, so none depends on the machine's speed.
"""

import pytest

pytestmark = pytest.mark.plumbing

LIMIT = "--timeout=300"


@pytest.mark.real
def test_alarm_while_vela_works_and_under_pytest_cov(run):
    code = """
        class Hangs:
            def __reduce__(self):
                hang = "import os, signal; os.kill(os.getppid(), signal.SIGALRM); signal.pause()"
                return exec, (hang,)
        @once
        def test_hangs(delegation, monkeypatch):
            monkeypatch.setattr("pytest_delegation.backends.ethos_u.vela.run_vela", Hangs())
            delegation.check(Conv(), image())
        @once
        def test_after(): Conv()(image())
    """
    done = run(code, LIMIT, "--cov=.", "--tb=short", separately=True)
    assert [case["status"] for case in done.cases] == ["not_checked", "delegated"]
    assert "Timeout" in done.case("test_hangs")["message"]
    assert "TOTAL" in done.output


@pytest.mark.parametrize(
    ("marker", "rest_of_import", "finishes"),
    [("@once", "", True), ("@once", "time.sleep(60)", False), ("", "", False)],
    ids=["marked", "hanging import", "unmarked"],
)
def test_alarm_during_an_import(run, pytester, monkeypatch, marker, rest_of_import, finishes):
    if rest_of_import:
        monkeypatch.setattr("pytest_delegation.plugin.timeout_alarm._MAX_RETRIES", 2)
    pytester.makepyfile(
        heavy=f"""
        import pathlib, signal, time
        signal.raise_signal(signal.SIGALRM)
        {rest_of_import}
        pathlib.Path("finished").touch()
        """
    )
    done = run(f"{marker}\ndef test_a(): import heavy, time; time.sleep(60)", LIMIT)
    assert "Failed: Timeout" in done.output
    assert (pytester.path / "finished").exists() == finishes


@pytest.mark.real
def test_alarm_while_torch_swaps_kernels(run):
    code = """
        import signal, time
        from torch.export import exported_program
        @once
        def test_stopped(delegation, monkeypatch):
            def ring(op):
                monkeypatch.undo()
                signal.raise_signal(signal.SIGALRM)
                open("went on", "w").close()
                return exported_program._is_op_registered_to_fake_rule(op)
            monkeypatch.setattr(exported_program, "_is_op_registered_to_fake_rule", ring)
            delegation.check(Conv(), image())
            time.sleep(60)
        def test_the_swap_went_on(): assert os.path.exists("went on")
    """
    done = run(code, LIMIT, "--tb=short")
    done.result.assert_outcomes(failed=1, passed=1)
    assert "Failed: Timeout" in done.output


def test_alarm_at_an_instruction_without_a_line_number(run):
    code = """
        import signal, time
        def ring(): signal.raise_signal(signal.SIGALRM)
        # One entry for each instruction, which says that it has no location.
        nowhere = bytes([0xF8]) * (len(ring.__code__.co_code) // 2)
        ring.__code__ = ring.__code__.replace(co_linetable=nowhere)
        @once
        def test_a(): ring(); time.sleep(60)
    """
    done = run(code, LIMIT)
    done.result.assert_outcomes(failed=1)
    assert "Failed: Timeout" in done.output


@pytest.mark.real
def test_after_an_alarm_nothing_is_stored_and_a_failure_says_so(run):
    code = """
        import signal
        def test_stopped(): signal.raise_signal(signal.SIGALRM)
        @once
        def test_after(delegation): delegation.check(Sorts(), image())
    """
    (case,) = run(code, LIMIT).cases
    assert "pytest-timeout stopped an earlier test" in case["diagnosis"]
    (alone,) = run(None, LIMIT, "-k", "test_after").cases
    assert (alone["status"], alone["reused"], alone["warnings"]) == ("fallback", False, [])


def test_thread_method_leaves_the_alarm_signal_alone(run):
    code = """
        import signal
        def test_a(): assert signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
    """
    run(code, LIMIT, "--timeout-method=thread").result.assert_outcomes(passed=1)
