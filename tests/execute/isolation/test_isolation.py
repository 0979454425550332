"""Crashes stay in the child process, and a check leaves no trace."""

import copy
import ctypes
import gc
import os
import signal
import subprocess
import sys
import time
import weakref

import psutil
import pytest
import torch
from torch import nn

from pytest_delegation import DelegationSetupError
from pytest_delegation.core.errors import ToolError
from pytest_delegation.execute.child import Child
from support import HEADER, is_gone, only_on, wait_until
from tiny_models import Accumulates, Conv, image

pytestmark = pytest.mark.plumbing


@pytest.fixture
def child():
    child = Child(timeout=30)
    yield child
    child.close()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((ctypes.string_at, 0), r"was killed by SIGSEGV \(signal 11\)"),
        ((os.abort,), "was killed by SIGABRT"),
        ((sys.exit, 2), "exited with status 2"),
        ((os._exit, 0), "exited with status 0"),
        ((int, "x"), "failed: ValueError"),
    ],
)
def test_child_survives_as_a_new_process(child, call, message):
    first = child.call("Tool", os.getpid)
    assert child.call("Tool", os.getpid) == first != os.getpid()
    with pytest.raises(ToolError, match=f"Tool {message}"):
        child.call("Tool", *call)
    assert child.call("Tool", os.getpid) != first
    assert is_gone(first)


def test_last_native_output_is_shown(child):
    code = "import ctypes; ctypes.CDLL(None).puts(b'last words'); ctypes.string_at(0)"
    with pytest.raises(ToolError, match=r"(?s)SIGSEGV.*last words"):
        child.call("Tool", exec, code)


def test_hang_is_ended():
    with pytest.raises(ToolError, match=r"timed out after 0\.5 s.*delegation_timeout"):
        Child(timeout=0.5).call("Tool", time.sleep, 60)


@pytest.mark.parametrize(
    ("task", "target", "stage"),
    [
        ("backends.ethos_u.vela.run_vela", "ethos-u55-128", "lower"),
        ("backends.ethos_u.tosa_runner.run_tosa", "ethos-u55-128", "numerics"),
        ("execute.runtime._run_loaded", "xnnpack", "numerics"),
    ],
)
def test_crash_of_each_tool_is_an_error_and_only_velas_is_cached(
    check, make_session, monkeypatch, task, target, stage
):
    class Aborts:
        def __reduce__(self):
            return os.abort, ()

    model, x, session = Conv(), image(), make_session()
    with monkeypatch.context() as patch:
        patch.setattr(f"pytest_delegation.{task}", Aborts())
        error = check(model, x, target=target, session=session).error
    assert (error.stage, "SIGABRT" in error.message) == (stage, True)
    again = check(model, x, target=target, session=session)
    # Vela has been called a second time, and has crashed again.
    assert (again.status, again.reused) == (
        ("error", True) if "vela" in task else ("delegated", False)
    )


@pytest.mark.parametrize("cause", [KeyboardInterrupt, MemoryError, OSError])
def test_failure_that_is_not_the_models_fault_is_not_cached(
    check, make_session, monkeypatch, cause
):
    def fail(*args, **options):
        raise RuntimeError("wrapped by upstream") from cause()

    monkeypatch.setattr("pytest_delegation.build.quantize._prepared", fail)
    model, x, session = Conv(), image(), make_session()
    results = [check(model, x, session=session) for _ in range(2)]
    assert [(result.error.stage, result.reused) for result in results] == [("quantize", False)] * 2


@pytest.mark.real
def test_time_limit_comes_from_ini_and_is_not_cached(run):
    code = "@once\ndef test_a(delegation): delegation.check(Conv(), image())"
    (case,) = run(code, "-o", "delegation_timeout=0.001").cases
    assert "Vela timed out" in case["error"]["message"]
    run(None).result.assert_outcomes(passed=1)


@pytest.mark.real
@only_on((1, 6))
@pytest.mark.parametrize("options", [(), ("-n", "1")], ids=["serial", "xdist"])
def test_velas_segfault_fails_one_case(run, options):
    code = """
        @once
        @pytest.mark.parametrize("model", [CrashesVela, Conv])
        def test_a(delegation, model): delegation.check(model(), image())
    """
    crashed, after = run(code, *options).cases
    assert (crashed["error"]["stage"], after["outcome"]) == ("lower", "passed")
    assert "Vela was killed by SIGSEGV" in crashed["error"]["message"]


@pytest.mark.real
def test_ctrl_c_leaves_nothing_and_writes_a_partial_report(run, pytester, monkeypatch):
    pytester.makepyfile(
        test_user=HEADER
        + """
import psutil
@once
def test_first(delegation): delegation.check(Conv(), image())
@once
def test_interrupted(delegation):
    (child,) = psutil.Process().children()
    child.suspend()
    open("child", "w").write(str(child.pid))
    delegation.check(Conv(), image(size=7))
"""
    )
    temporary = pytester.mkdir("temporary")
    monkeypatch.setenv("TMPDIR", str(temporary))
    command = [sys.executable, "-m", "pytest", "-pno:randomly", "-pno:cacheprovider"]
    process = pytester.popen(
        [*command, "--delegation-markdown=report.md"],
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        wait_until(
            lambda: (pytester.path / "child").exists() and list(temporary.glob("*/out.tosa"))
        )
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == pytest.ExitCode.INTERRUPTED
    finally:
        process.kill()
    assert not psutil.pid_exists(int((pytester.path / "child").read_text()))
    # torch makes its own cache folder when it is imported.
    assert [p.name for p in temporary.iterdir() if not p.name.startswith("torchinductor")] == []
    report = (pytester.path / "report.md").read_text()
    assert "Delegation: partial" in report
    assert "1 case: 1 delegated" in report


@pytest.mark.essential
def test_users_objects_are_unchanged(check):
    model = nn.Sequential(nn.ReLU(inplace=True), Accumulates())
    x, calibration = image(), image(batch=3)
    before = copy.deepcopy((model.state_dict(), x, calibration))
    check(model, x, calibration=calibration)
    torch.testing.assert_close((model.state_dict(), x, calibration), before, rtol=0, atol=0)

    in_training = nn.BatchNorm2d(3)
    with pytest.raises(DelegationSetupError):
        check(in_training, x)
    assert (in_training.num_batches_tracked, in_training.training) == (0, True)


@pytest.mark.real
def test_global_state_is_unchanged_and_a_pass_is_silent(run):
    """In a new process, because much of it happens when ExecuTorch is first imported."""
    code = """
        import gc, logging, random, sys, warnings, numpy as np
        def state():
            root = logging.getLogger()
            return (
                random.getstate(), np.random.get_state()[1].tolist(),
                torch.get_rng_state().tolist(),
                list(root.handlers), root.level, root.manager.disable, list(warnings.filters),
                sys.getrecursionlimit(), gc.get_threshold(), gc.isenabled(), dict(os.environ),
            )
        @marked(["ethos-u55-128", "xnnpack"], layouts="given")
        def test_a(delegation):
            model, x = Conv(), image()
            sys.setrecursionlimit(1234)
            before = state()
            delegation.check(model, x)
            assert state() == before
    """
    options = ("-qs", "-W", "error", "--import-mode=importlib", "-o", "log_cli_level=DEBUG")
    done = run(code, *options, separately=True)
    done.result.assert_outcomes(passed=2)
    assert done.result.errlines == []
    ours = ("test_user.py::", "PASSED", "delegation json report", "2 passed", "=")
    assert [
        line for line in done.result.outlines if line.strip(".") and not line.startswith(ours)
    ] == []


def test_results_keep_no_tensors_or_graphs_alive(check):
    model, x = Conv(), image()
    references = [weakref.ref(model), weakref.ref(x)]
    result = check(model, x, max_cycles=1)
    del model, x
    gc.collect()
    assert result.status == "over_budget"
    assert [reference() for reference in references] == [None, None]
