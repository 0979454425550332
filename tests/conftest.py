import atexit
import gc
import json
import sys
import textwrap
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from _pytest.pytester import SysModulesSnapshot
from hypothesis import settings

import ready_findings
from pytest_delegation.api.cases import run_case
from pytest_delegation.api.keys import parse_keys
from pytest_delegation.api.plan import build_plan
from pytest_delegation.api.prepare import prepared
from pytest_delegation.api.request import Request
from pytest_delegation.engine.resources import Resources
from pytest_delegation.records.recipe import Recipe
from pytest_delegation.records.settings import Inquiry, Settings
from support import HEADER, OTHER_PLUGINS_OFF, ROOT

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
        monkeypatch.setattr("pytest_delegation.engine.export.export", refuse)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def make_resources(tmp_path_factory):
    opened = []

    def make(folder=None, **options):
        folder = folder or tmp_path_factory.mktemp("cache")
        opened.append(Resources(Settings(**options), ROOT, f"run-{len(opened)}", lambda: folder))
        return opened[-1]

    yield make
    for resources in opened:
        resources.close()


@pytest.fixture(scope="session")
def check(start_check):
    """One real check without pytest around it. It returns the result, pass or fail."""
    return start_check


@pytest.fixture(scope="session")
def start_check(make_resources):
    """`check` for the quick tier, where it must be refused before export."""
    shared = make_resources()

    def check(model, inputs, *, layout="given", resources=shared, artifacts=None, **options):
        inquiry = Inquiry(**{key: options.pop(key) for key in vars(Inquiry()) if key in options})
        data = {key: options.pop(key) for key in vars(Request(model)) if key in options}
        recipe = {key: options.pop(key) for key in vars(Recipe()) if key in options}
        keys = {"target": "ethos-u55-128", "layouts": layout, **options}
        plan = build_plan(parse_keys(keys))
        request = Request(model, inputs, recipe=Recipe(**recipe), **data)
        with prepared(request, plan.cases, resources) as ready:
            return run_case(ready, plan.cases[0], plan.policy, resources, inquiry, artifacts)

    return check


@pytest.fixture
def evaluations(monkeypatch):
    """Ready findings in place of the engine's. The list holds what each was asked for."""
    calls = []

    def evaluate(model, case, resources, **options):
        samples = [sample.tensors for sample in model.calibration_samples()]
        calls.append(SimpleNamespace(model=model, samples=samples, case=case, resources=resources))
        calls[-1].evaluation = list(model.evaluation or ())
        return ready_findings.evaluate(model, case, resources, **options)

    monkeypatch.setattr(ready_findings.SEAM, evaluate)
    # Ready findings come from no program, so there is none to mend.
    monkeypatch.setattr("pytest_delegation.diagnose.inquire.subject_of", lambda *given: None)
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
    engine = () if request.node.get_closest_marker("real") else ("-p", "ready_findings")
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

    def run(code, *options, separately=False, plugins=OTHER_PLUGINS_OFF):
        if code is not None:
            pytester.makepyfile(test_user=HEADER + textwrap.dedent(code))
        report = pytester.path / "report.json"
        runner = pytester.runpytest_subprocess if separately else pytester.runpytest_inprocess
        always = (f"--delegation-json={report}", "-odelegation_fixes=off", NO_GC)
        result = runner(*always, *engine, *plugins, *options)
        return Finished(result, json.loads(report.read_text()) if report.exists() else None)

    return run
