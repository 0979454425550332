"""The pytest hooks. Loading them and collecting tests imports neither torch nor ExecuTorch."""

import os
import signal
import uuid
from collections.abc import Generator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import pytest

from ..api import RunningTest, running, running_test
from ..build.session import Session
from ..core.errors import DelegationSetupError
from ..report.files import require_reports_writable, require_writable_folder, withdraw_reports
from .baseline import Baseline, ExistingTests, note_shared_fixture, open_baseline
from .collector import Collector
from .fixture import Delegation
from .fixture_watch import FixtureWatch
from .folding import Folding
from .marked_test import MarkedTest, bundles_of, finish_bundles
from .options import (
    CASE_PARAMETER,
    MARKER_HELP,
    MARKER_NAME,
    CaseParameter,
    RunOptions,
    add_options,
    early_report_files,
    read_markers,
    read_options,
)
from .outcome import fail_without_verdict, show_diagnosis_alone
from .payload import Announcer, attach, payload_of, with_raised
from .progress import PROGRESS, Receiver, Sender
from .timeout_alarm import wrap_alarm

_OPTIONS = pytest.StashKey[RunOptions]()
_BASELINE = pytest.StashKey[Baseline | None]()
_SESSION = pytest.StashKey[Session]()
_FIXTURES = pytest.StashKey[FixtureWatch]()
_RUNNING_TEST = pytest.StashKey[RunningTest | None]()
_MARKED_TEST = pytest.StashKey[MarkedTest | None]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # A broken conftest.py or a bad option ends the run before any other hook can do this.
    withdraw_reports(early_report_files(early_config))
    if "PYTEST_XDIST_WORKER" in os.environ:
        # torch's idle threads would spin on the other workers' cores. This changes no number, as
        # fewer threads would. It must be set before a conftest.py imports torch.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", MARKER_HELP)
    worker = getattr(config, "workerinput", None)
    try:
        config.stash[_OPTIONS] = read_options(config)
        options = config.stash[_OPTIONS].unmarked
        baseline = config.stash[_BASELINE] = open_baseline(config, options)
        existing = ExistingTests(baseline) if baseline else None
        if existing:
            config.pluginmanager.register(existing, "delegation-existing-tests")
        if worker is None:
            require_reports_writable(options.report_files, "--delegation-")
            require_writable_folder(options.artifacts, "--delegation-artifacts")
            require_writable_folder(options.bundle, "--delegation-bundle")
            require_writable_folder(options.mend, "--delegation-mend")
            collector = Collector(options, baseline, existing, config.rootpath)
            config.pluginmanager.register(collector, "delegation-collector")
            config.pluginmanager.register(Folding(collector), "delegation-folding")
            config.stash[PROGRESS] = Receiver(config, collector.keep, is_shown=options.progress)
            config.pluginmanager.register(config.stash[PROGRESS], "delegation-progress")
        else:
            config.stash[PROGRESS] = Sender(worker)
            config.pluginmanager.register(Announcer(worker), "delegation-announcer")
    except DelegationSetupError as error:
        raise pytest.UsageError(str(error)) from None
    cache = getattr(config, "cache", None)
    session = config.stash[_SESSION] = Session(
        options,
        config.rootpath,
        run_id=worker["testrunuid"] if worker else uuid.uuid4().hex,
        cache_folder=partial(cache.mkdir, "delegation") if cache else None,
        listener=config.stash[PROGRESS].show,
    )
    config.add_cleanup(session.close)
    config.stash[_FIXTURES] = FixtureWatch()
    config.pluginmanager.register(config.stash[_FIXTURES], "delegation-fixtures")


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    test = metafunc.definition
    try:
        cases = read_markers(list(test.iter_markers(MARKER_NAME)), test.config.stash[_OPTIONS])
    except DelegationSetupError as error:
        raise pytest.Collector.CollectError(f"{test.nodeid}: {error}") from None
    if cases:
        ids = [case.id for case in cases]
        values = [CaseParameter(case, frozenset(ids)) for case in cases]
        metafunc.fixturenames.append(CASE_PARAMETER)
        metafunc.parametrize(CASE_PARAMETER, values, ids=ids)


@pytest.fixture
def delegation(request: pytest.FixtureRequest) -> Delegation:
    """Checks a model for the target and layout of the current `fully_delegated` case."""
    marked_test = request.node.stash.get(_MARKED_TEST, None)
    if marked_test is None:
        raise DelegationSetupError(
            "The delegation fixture needs the marker: add "
            f'@pytest.mark.{MARKER_NAME}(target="...") to the test, without enabled=False.'
        )
    marked_test.uses_fixture = True
    return Delegation(marked_test)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    marked_test = item.stash[_MARKED_TEST] = _marked_test(item)
    test = marked_test.as_running_test() if marked_test else _unmarked(item)
    item.stash[_RUNNING_TEST] = replace(test, session=item.config.stash[_SESSION])
    with _running(item):
        yield
    if marked_test:
        marked_test.finish_setup()


def _marked_test(item: pytest.Item) -> MarkedTest | None:
    # A doctest gets its module's `pytestmark`, which is meant for the test functions.
    if item.get_closest_marker(MARKER_NAME) is None or isinstance(item, pytest.DoctestItem):
        return None
    stash = item.config.stash
    marked_test = MarkedTest(item, stash[_OPTIONS], stash[_BASELINE], stash[_SESSION])
    return marked_test if marked_test.is_marked else None


def _unmarked(item: pytest.Item) -> RunningTest:
    options, baseline = item.config.stash[_OPTIONS].unmarked, item.config.stash[_BASELINE]
    test = RunningTest(strict=options.strict, bundles=bundles_of(item, options), options=options)
    if baseline is None:
        return test
    return replace(test, against_baseline=baseline.comparison(item, options, test.results))


def _running(item: pytest.Item) -> AbstractContextManager[None]:
    return running(item.stash.get(_RUNNING_TEST, None) or RunningTest())


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_fixture_setup(request: pytest.FixtureRequest) -> Generator[None, object, object]:
    __tracebackhide__ = True
    if request.scope == "function" and (marked_test := request.node.stash.get(_MARKED_TEST, None)):
        marked_test.seed()
    test = running_test()
    if request.scope != "function" and test.against_baseline:
        test = replace(test, results=test.shared_results, against_baseline=note_shared_fixture)
    with running(test):
        return (yield)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    marked_test = item.stash.get(_MARKED_TEST, None)
    if marked_test:
        marked_test.require_case()
    with _running(item):
        yield
    if marked_test:
        marked_test.require_checked()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    with _running(item):
        yield


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    __tracebackhide__ = True
    marked_test = pyfuncitem.stash.get(_MARKED_TEST, None)
    if marked_test is None:
        return (yield)
    with marked_test.running_body(pyfuncitem.config.stash[_FIXTURES].work_for(pyfuncitem)):
        return (yield)


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_timeout_set_timer(item: pytest.Item) -> Generator[None, object, object]:
    before = signal.getsignal(signal.SIGALRM)
    result = yield
    handler = signal.getsignal(signal.SIGALRM)
    # pytest-timeout's thread method sets no handler: it ends the whole process.
    if handler is not before and callable(handler):
        is_marked = item.get_closest_marker(MARKER_NAME) is not None
        wrap_alarm(handler, patient=is_marked, on_stop=item.config.stash[_SESSION].note_timeout)
    return result


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[Any]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    marked_test = item.stash.get(_MARKED_TEST, None)
    is_full = item.config.getoption("fulltrace", False)
    diagnosis = None if is_full else show_diagnosis_alone(report, call)
    fail_without_verdict(report, call, marked_test.take_undecided() if marked_test else None)
    test = item.stash.get(_RUNNING_TEST, None)
    if test:
        finish_bundles(test, report)
    results = [*test.results, *test.shared_results] if test else []
    if marked_test or results:
        parameter = marked_test.parameter if marked_test else None
        payload = payload_of(item, parameter.case if parameter else None, results)
        if call.excinfo and diagnosis and report.longrepr is diagnosis:
            payload = with_raised(payload, call.excinfo.value)
        attach(report, payload)
    if report.when == "teardown":
        item.stash[_MARKED_TEST] = item.stash[_RUNNING_TEST] = None
    return report
