"""Have pytest's terminal summary tell each fault once, however many layouts share it.

The summary gets copies of the reports. JUnit XML and other plugins keep each case's whole text.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any

import pytest

from ..report.run import Failure
from ..report.terminal import failure_lines
from .collector import Collector


@dataclass(frozen=True)
class _Text:
    """As much of a report's `longrepr` as the terminal reporter uses."""

    reprcrash: Any

    def toterminal(self, writer: Any) -> None:
        writer.line(str(self))

    def __str__(self) -> str:
        return str(self.reprcrash.message)


class Folding:
    """pytest prints its failures before the plugins' summaries, and its short summary after."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._reports: list[pytest.TestReport] = []
        # By a test's id, the failure that is all that its report says.
        self._failures: dict[str, Failure] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_terminal_summary_around(
        self, terminalreporter: pytest.TerminalReporter
    ) -> Generator[None, None, None]:
        run, stats = self._collector.run, terminalreporter.stats
        if run is None or not stats.get("failed"):
            return (yield)
        self._reports = stats["failed"]
        self._failures = {
            entry.nodeid: failure
            for failure in run.failures
            for entry in failure.entries
            if entry.was_raised
        }
        stats["failed"] = list(self._in_full())
        try:
            return (yield)
        finally:
            stats["failed"] = self._reports

    @pytest.hookimpl(tryfirst=True, specname="pytest_terminal_summary")
    def pytest_terminal_summary_first(self, terminalreporter: pytest.TerminalReporter) -> None:
        """Other plugins' summaries read the reports as they were."""
        if self._reports:
            terminalreporter.stats["failed"] = self._reports

    @pytest.hookimpl(trylast=True, specname="pytest_terminal_summary")
    def pytest_terminal_summary_last(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._reports:
            terminalreporter.stats["failed"] = list(self._in_short())

    def _in_full(self) -> Iterator[pytest.TestReport]:
        for report, failure, is_first in self._with_failures():
            if failure is None:
                yield report
            elif is_first and not self._collector.prints_failures:
                is_shared = len(failure.entries) > 1 or failure.entries[0].warnings
                yield _saying(report, "\n".join(failure_lines(failure))) if is_shared else report
            elif report.sections:
                # What the test has printed is in no other place.
                where = "below" if self._collector.prints_failures else "above"
                yield _saying(report, f"The failure is described {where}.")

    def _in_short(self) -> Iterator[pytest.TestReport]:
        """In CI and under -vv, the short summary would have each whole text again."""
        for report, failure, is_first in self._with_failures():
            if failure is None or (is_first and not failure.entries[0].is_diagnosed):
                yield report
            else:
                first = failure.entries[0]
                yield _saying(report, first.title if is_first else "the same fault")

    def _with_failures(self) -> Iterator[tuple[pytest.TestReport, Failure | None, bool]]:
        """Each report, its failure if it can be folded, and whether it is the first with that."""
        told: set[int] = set()
        # Under xdist, reports arrive in any order, and the text is that of the first layout.
        order = {nodeid: position for position, nodeid in enumerate(self._failures)}
        in_order = iter(
            sorted(filter(self._can_fold, self._reports), key=lambda r: order[r.nodeid])
        )
        for report in self._reports:
            if not self._can_fold(report):
                yield report, None, True
                continue
            report = next(in_order)
            failure = self._failures[report.nodeid]
            yield report, failure, id(failure) not in told
            told.add(id(failure))

    def _can_fold(self, report: pytest.TestReport) -> bool:
        has_crash = getattr(report.longrepr, "reprcrash", None) is not None
        return report.nodeid in self._failures and report.when == "call" and has_crash


def _saying(report: pytest.TestReport, text: str) -> pytest.TestReport:
    changed: Any = copy(report)
    crash = copy(changed.longrepr.reprcrash)
    crash.message = text
    changed.longrepr = _Text(crash)
    return changed  # type: ignore[no-any-return]
