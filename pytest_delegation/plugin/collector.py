"""Gather records from test reports and write the reports. Under xdist, only the controller does."""

from __future__ import annotations

import re
import threading
import traceback
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from ..backends import installed_versions
from ..core.errors import DelegationSetupError
from ..core.options import Options
from ..report import terminal
from ..report.files import begin_reports, describe_written, write_partial_reports, write_reports
from ..report.run import Entry, PytestOutcome, Report
from .baseline import Baseline, ExistingTests, update_baseline
from .payload import AnnouncedCases, Payload, detach

_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
_NOTHING_CHECKED = "Nothing was checked, which fails the run under --delegation-strict."


@dataclass
class _Seen:
    payload: Payload
    outcome: PytestOutcome | None = None
    message: str | None = None
    # As in the payload of the report that gave the outcome.
    raised: int | None = None


class Collector:
    def __init__(
        self,
        options: Options,
        baseline: Baseline | None,
        existing: ExistingTests | None,
        root: Path,
    ) -> None:
        self._root = root
        self._options = options
        self._baseline = baseline
        self._existing = existing
        self._collected: Sequence[str] = ()
        self._ended: dict[str, PytestOutcome] = {}
        self._seen: dict[str, _Seen] = {}
        # The failures of tests that are still searching for fixes.
        self._early: dict[str, Payload] = {}
        # Under xdist, those arrive in threads of their own.
        self._writing = threading.Lock()
        self._announced = AnnouncedCases()
        self._collection_failed = False
        self.run: Report | None = None
        self._unwritten: dict[str, str] = {}
        # Each of these problems fails the run, even if all its tests have passed.
        self._problems: list[str] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._collection_failed |= report.failed

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._collected = [item.nodeid for item in session.items]

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._collected = ids

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        self._announced.listen_to(node)

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_xdist_make_scheduler(
        self, config: pytest.Config, log: Any
    ) -> Generator[None, Any, Any]:
        from xdist.scheduler import LoadScheduling

        from .scheduling import LayoutsTogether

        # Any other is one that the user has chosen.
        scheduler = yield
        is_default = type(scheduler) is LoadScheduling
        return LayoutsTogether(config, log, self._announced) if is_default else scheduler

    def keep(self, nodeid: str, payload: Payload) -> None:
        """Put a failure into the report files at once, in case the run is killed."""
        with self._writing:
            if self.run is None:
                self._early[nodeid] = payload
                run = self._run_so_far(pytest.ExitCode.INTERRUPTED)
                write_partial_reports(run, self._options.report_files)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        with self._writing:
            self._note(report)

    def _note(self, report: pytest.TestReport) -> None:
        if report.when == "setup":
            # With pytest-rerunfailures, only a test's last run counts.
            self._seen.pop(report.nodeid, None)
        outcome = _outcome(report)
        if outcome:
            self._ended[report.nodeid] = outcome
        seen = self._seen.get(report.nodeid)
        early = None if report.when == "setup" else self._early.pop(report.nodeid, None)
        payload = detach(report) or early or (seen.payload if seen else None)
        # xdist makes up such a report for the test in which a worker has died.
        if payload is None and report.when not in ("setup", "call", "teardown"):
            payload = self._announced.payload_for(report.nodeid)
            if payload is None:
                # An unmarked test may have been about to make a check, so the run is partial.
                self._ended.pop(report.nodeid, None)
        if payload is None:
            return
        # An unmarked test's first check may come in its teardown, after its outcome.
        earlier = self._ended.get(report.nodeid) if report.when == "teardown" else None
        seen = self._seen.setdefault(report.nodeid, _Seen(payload, None if outcome else earlier))
        seen.payload = payload
        if outcome and seen.outcome != "failed":
            seen.outcome, seen.message, seen.raised = outcome, _message(report), payload.raised

    def pytest_sessionstart(self) -> None:
        begin_reports(self._options.report_files)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(
        self, session: pytest.Session, exitstatus: int
    ) -> Generator[None, None, None]:
        with self._writing:
            run = self.run = self._with_baseline(self._run_so_far(exitstatus))
        self._unwritten = write_reports(run, self._options.report_files)
        try:
            yield
        except OSError as error:
            # Left to pytest, this would end the run before any diagnosis is printed.
            if not run.entries or not _comes_from_junitxml(error):
                raise
            self._problems.append(f"The JUnit XML report could not be written: {error.strerror}")
        has_passed = exitstatus == pytest.ExitCode.OK
        if self._options.strict and has_passed and run.verdict == "nothing checked":
            self._problems.append(_NOTHING_CHECKED)
        if has_passed and (self._unwritten or self._problems):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _with_baseline(self, run: Report) -> Report:
        if self._existing and run.complete:
            passed = {nodeid for nodeid, outcome in self._ended.items() if outcome == "passed"}
            unused = self._existing.unused_entries(run.entries, passed)
            run = replace(run, unused_entries=tuple(unused))
        if (baseline := self._baseline) and baseline.updating:
            try:
                run = self._updated(baseline, run)
            except DelegationSetupError as error:
                self._problems.append(str(error))
        return run

    def _updated(self, baseline: Baseline, run: Report) -> Report:
        if not self._options.prune_baseline:
            return replace(run, baseline_update=update_baseline(baseline, run.entries, ()))
        line = update_baseline(baseline, run.entries, run.unused_entries)
        line += "" if run.complete else ". Nothing was removed, since the run was not complete."
        return replace(run, baseline_update=line, unused_entries=())

    def _run_so_far(self, exitstatus: int) -> Report:
        tests = self._seen | {test: _Seen(each, "failed") for test, each in self._early.items()}
        order = {nodeid: position for position, nodeid in enumerate(self._collected)}
        entries = [
            Entry(
                **vars(result),
                nodeid=nodeid,
                test=seen.payload.test,
                index=index,
                outcome=seen.outcome,
                message=seen.message,
                root=self._root,
                was_raised=index == seen.raised and seen.outcome == "failed",
            )
            for nodeid, seen in sorted(tests.items(), key=lambda pair: order.get(pair[0], 0))
            if seen.outcome
            for index, result in enumerate(seen.payload.entries)
        ]
        finished = exitstatus in _FINISHED and self._ended.keys() >= set(self._collected)
        return Report(
            tuple(entries),
            complete=finished and not self._collection_failed,
            versions=installed_versions() if self._options.report_files else {},
            narrowed_to=self._options.only_layouts,
        )

    @property
    def prints_failures(self) -> bool:
        # After an early end, pytest lacks some tests' reports, so nobody else would print them.
        return self._options.report or bool(self._early)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.run is None:
            return
        if self.prints_failures:
            lines = terminal.render(self.run, verbose=terminalreporter.verbosity > 0)
        else:
            lines = terminal.notices(self.run)
        lines += self._problems
        if lines:
            terminalreporter.write_sep("=", "delegation")
        for line in lines:
            terminalreporter.write_line(line)
        for line in describe_written(self._options.report_files, self._unwritten):
            terminalreporter.write_line(f"delegation {line}")


def _comes_from_junitxml(error: OSError) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    return any(frame.filename.endswith("junitxml.py") for frame in frames)


def _outcome(report: pytest.TestReport) -> PytestOutcome | None:
    """What a report says of its test, if anything: a setup that passed says nothing."""
    expected_to_fail = hasattr(report, "wasxfail")
    if report.failed:
        return "failed"
    if report.skipped:
        return "xfailed" if expected_to_fail else "skipped"
    if report.passed and report.when == "call":
        return "xpassed" if expected_to_fail else "passed"
    return None


def _message(report: pytest.TestReport) -> str | None:
    if hasattr(report, "wasxfail"):
        return str(report.wasxfail) or None
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2]
    crash = getattr(report.longrepr, "reprcrash", None)
    # Not `longreprtext`, to which xdist adds the worker's name.
    message = crash.message if crash else str(report.longrepr or "")
    return re.sub(r"^pytest_delegation\.(\w+\.)*|'gw\d+' ", "", message) or None
