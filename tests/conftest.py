import atexit
import gc
import json
import math
import sys
import textwrap
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from _pytest.pytester import SysModulesSnapshot
from hypothesis import settings

import ready_findings
from pytest_delegation.api import check_in_session
from pytest_delegation.build.cache import trusted as patches
from pytest_delegation.build.session import Session
from pytest_delegation.core.options import Options
from support import HEADER, OTHER_PLUGINS_OFF, ROOT, main

pytest_plugins = ["pytester"]

# This plugin ends each run with full garbage collections, which are slow once torch is loaded.
NO_GC = "-pno:unraisableexception"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "check" in item.fixturenames:
            item.add_marker("real")


def pytest_collection_finish():
    # torch is loaded by now. Without this, every full garbage collection walks all of it.
    gc.freeze()
    atexit.register(gc.unfreeze)


@pytest.fixture(autouse=True)
def only_real_tests_lower(request, monkeypatch):
    """Keeps the quick tier quick."""

    def refuse(*arguments):
        pytest.fail("This test reached export. Use ready findings, or mark it `real`.")

    if not request.node.get_closest_marker("real"):
        # Every export begins with this call. A patch of `export_module` itself would outlast the
        # test in each module that first imports that name now.
        monkeypatch.setattr("pytest_delegation.build.export.for_export", refuse)


@pytest.fixture(autouse=True, scope="session")
def injected_faults_are_no_patch():
    """They stay for good, and would turn the cache off for every later test."""
    is_users = patches._is_users
    with patch.object(
        patches, "_is_users", lambda file, name: name != "injected_fault" and is_users(file, name)
    ):
        yield


@pytest.fixture(autouse=True)
def no_case_is_slow(monkeypatch):
    """What a test prints must not depend on the machine's speed."""
    for name in ("QUICK_SECONDS", "SECONDS_BETWEEN_LINES"):
        monkeypatch.setattr(f"pytest_delegation.report.progress.{name}", math.inf)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def make_session(tmp_path_factory):
    opened = []

    def make(folder=None, **options):
        folder = folder or tmp_path_factory.mktemp("cache")
        opened.append(Session(Options(**options), ROOT, f"run-{len(opened)}", lambda: folder))
        return opened[-1]

    yield make
    for session in opened:
        session.close()


@pytest.fixture(scope="session")
def check(start_check):
    """One real check without pytest around it. It returns the result, pass or fail."""
    return start_check


@pytest.fixture(scope="session")
def start_check(make_session):
    """`check` for the quick tier, where it must be refused before export."""
    shared = make_session()

    def check(model, inputs, *, layout="given", session=shared, artifacts=None, **options):
        options = {"target": "ethos-u55-128", "layouts": layout, "fixes": False, **options}
        (result,) = check_in_session(session, model, inputs, artifacts, **options)
        return result

    return check


@pytest.fixture
def checked_cases(monkeypatch):
    """Ready findings in place of the stages'. The list holds the model and case of each."""
    calls = []

    def noted(model, case):
        method = next(iter(model.methods.values()))
        samples = [sample.tensors for sample in method.calibration_samples()]
        evaluation = list(method.evaluation or ())
        calls.append(
            SimpleNamespace(
                model=model, method=method, case=case, samples=samples, evaluation=evaluation
            )
        )
        return ready_findings.findings_for(model, case)

    monkeypatch.setattr(ready_findings.SEAM, ready_findings.as_lookup(noted))
    # Ready findings come from no program, so there is none to mend.
    monkeypatch.setattr("pytest_delegation.diagnose.failure.FailedCase.exported", None)
    return calls


@dataclass
class Finished:
    result: pytest.RunResult
    report: dict | None

    @property
    def output(self):
        return f"{self.result.stdout}\n{self.result.stderr}"

    @property
    def cases(self):
        return self.report["cases"]

    def case(self, name):
        (found,) = [case for case in self.cases if name in case["nodeid"]]
        return found


@pytest.fixture
def run(pytester, monkeypatch, request):
    """Run pytest on test code, as a user would, and read the JSON report.

    The findings are ready-made, unless the test is marked `real`. Fixes are off.
    """
    findings = () if request.node.get_closest_marker("real") else ("-p", "ready_findings")
    loaded_before = set(sys.modules)

    def forget_only_the_users_modules(snapshot):
        # torch cannot be imported twice, and it imports parts of itself at any time.
        for name in sys.modules.keys() - loaded_before:
            module = sys.modules[name]
            if str(pytester.path) in str(vars(module).get("__file__") if module else ""):
                del sys.modules[name]

    monkeypatch.setattr(SysModulesSnapshot, "restore", forget_only_the_users_modules)
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'tests'}:{ROOT / 'example_models'}")
    for name in ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_TESTRUNUID", "CI"):
        monkeypatch.delenv(name, raising=False)

    def run(code, *options, separately=False, plugins=OTHER_PLUGINS_OFF, with_report=True):
        if code is not None:
            pytester.makepyfile(test_user=HEADER + textwrap.dedent(code))
        report = pytester.path / "report.json"
        runner = pytester.runpytest_subprocess if separately else pytester.runpytest_inprocess
        always = (*[f"--delegation-json={report}"] * with_report, "-odelegation_fixes=off", NO_GC)
        # A slow machine would add lines to the output.
        always += ("-odelegation_progress=off",)
        result = runner(*always, *findings, *plugins, *options)
        return Finished(result, json.loads(report.read_text()) if report.exists() else None)

    return run


@pytest.fixture
def run_command(capsys):
    """Runs `pytest-delegation` in this process, and gives its exit status and what it printed."""

    def run_command(*arguments):
        try:
            status = main(list(arguments))
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run_command


@pytest.fixture
def shell(request, tmp_path, monkeypatch, run_command):
    """Runs the command in a folder whose `models.py` holds the test file's `MODELS`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "models.py").write_text(request.module.MODELS)
    yield run_command
    sys.modules.pop("models", None)
