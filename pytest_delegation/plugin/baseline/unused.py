"""Tell the baseline's entries whose tests are gone from those whose tests only did not run."""

from collections.abc import Collection, Sequence
from typing import Any

import pytest

from ...records.case_key import CaseKey
from ...report.run import Entry
from .comparison import Baseline

_NARROWING_OPTIONS = ("keyword", "lf", "delegation_layouts")
_NARROWING_KEYS = ("delegation_target", "delegation_layouts")
_WORKER_OUTPUT = "delegation_collected"


class ExistingTests:
    """A plugin that notes what is collected, before any of it is deselected."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._tests: set[str] = set()
        self._files: set[str] = set()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._tests.add(item.nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.passed:
            self._files.add(report.nodeid)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # xdist's controller collects nothing itself.
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput[_WORKER_OUTPUT] = list(self._tests), list(self._files)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        tests, files = getattr(node, "workeroutput", {}).get(_WORKER_OUTPUT, ((), ()))
        self._tests.update(tests)
        self._files.update(files)

    def unused_entries(self, entries: Sequence[Entry], passed: Collection[str]) -> list[CaseKey]:
        """After a complete run, in which the tests `passed` have made all their checks."""
        baseline = self._baseline
        if _is_narrowed(baseline.config):
            return []
        used = {entry.key for entry in entries}
        unseen = [key for key in baseline.entries if key not in used and self._would_see(key)]
        undecided = {
            baseline.key(nodeid, target)
            for target in {key.target for key in unseen}
            for nodeid in self._tests.difference(passed)
        }
        return [key for key in unseen if key.first_check not in undecided]

    def _would_see(self, key: CaseKey) -> bool:
        """Not if its file was left out, or skipped as a whole."""
        file = key.test.partition("::")[0]
        return file in self._files or not (self._baseline.config.rootpath / file).exists()


def _is_narrowed(config: pytest.Config) -> bool:
    overridden = config.getoption("override_ini") or ()
    return (
        any(config.getoption(name, None) for name in _NARROWING_OPTIONS)
        or any("::" in argument for argument in config.args)
        or any(pair.startswith(_NARROWING_KEYS) for pair in overridden)
    )
