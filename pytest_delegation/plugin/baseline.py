"""The baseline in a pytest run: find each check's entry, record the run, and find stale entries."""

import os
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from ..backends import installed_versions
from ..core.errors import DelegationSetupError
from ..core.figures import Recorded, figures_of
from ..core.options import Options
from ..core.result import Result
from ..core.warning_codes import WarningCode
from ..core.wording import tallied
from ..report.baseline.compare import Lookup, hold_against, releases
from ..report.baseline.file import (
    CaseKey,
    Entries,
    key_of,
    locked,
    read_baseline,
    require_not_read_only,
    write_baseline,
)
from ..report.files import require_apart, require_writable_folder
from ..report.run import Entry
from .payload import function_id

_IN_SHARED_FIXTURE = WarningCode.BASELINE_NOT_COMPARED.saying(
    "Not compared with the baseline: the check is in a wider-scoped fixture, which belongs to no "
    "one test. Call assert_fully_delegated in a test."
)


@dataclass(frozen=True, kw_only=True)
class Baseline:
    path: Path
    updating: bool
    entries: Entries
    versions: dict[str, str]
    config: pytest.Config

    @property
    def shown_path(self) -> str:
        return self._shown(self.path)

    def _shown(self, path: Path) -> str:
        return os.path.relpath(path, self.config.invocation_params.dir)

    def key(self, nodeid: str, target: str, index: int = 0) -> CaseKey:
        return key_of(nodeid, target, index, self.config.rootpath)

    def comparison(
        self, item: pytest.Item, options: Options, earlier: Sequence[Result]
    ) -> Callable[[Result], Result]:
        """A function that compares one test's checks. `earlier` grows by their results."""

        def against_baseline(result: Result) -> Result:
            lookup = Lookup(
                entry=self.entries.get(self.key(item.nodeid, str(result.target), len(earlier))),
                versions=self.versions,
                command=self._update_command(item),
                updating=self.updating,
            )
            return hold_against(result, lookup, options)

        return against_baseline

    def _update_command(self, item: pytest.Item) -> str:
        words = ["pytest", f"{self._shown(item.path)}::{function_id(item).partition('::')[2]}"]
        # These decide the tests' ids.
        for flag, option in (("-c", "inifilename"), ("--rootdir", "rootdir")):
            if value := self.config.getoption(option):
                words += [flag, value]
        words += [f"--delegation-baseline={self.shown_path}", "--delegation-update-baseline"]
        return shlex.join(words)


def open_baseline(config: pytest.Config, options: Options) -> Baseline | None:
    path, updating = options.baseline, options.update_baseline
    if path is None and updating:
        raise DelegationSetupError(
            "--delegation-update-baseline needs a file: add --delegation-baseline=PATH, "
            "or set delegation_baseline in the ini file."
        )
    if options.prune_baseline and (not updating or _is_narrowed(config)):
        raise DelegationSetupError(
            "--delegation-prune-baseline needs --delegation-update-baseline, and a run of all "
            "tests: without -k, --lf, --delegation-layouts or test ids."
        )
    if path is None or config.getoption("help"):
        return None
    require_apart(options.report_files, [path], "--delegation-")
    exists = os.path.exists(path)  # noqa: PTH110 (Path.exists raises without permission)
    if not exists and not updating:
        raise DelegationSetupError(
            f"The baseline {path} does not exist. To record it, run the same command with "
            "--delegation-update-baseline, and commit the file."
        )
    if exists and updating:
        require_not_read_only(path)
    entries = read_baseline(path) if exists else {}
    if updating:
        # The new file is written beside the old one.
        require_writable_folder(path.resolve().parent, "--delegation-baseline")
    return Baseline(
        path=path, updating=updating, entries=entries, versions=installed_versions(), config=config
    )


def note_shared_fixture(result: Result) -> Result:
    return result.with_warnings(_IN_SHARED_FIXTURE)


def update_baseline(baseline: Baseline, entries: Sequence[Entry], remove: Sequence[CaseKey]) -> str:
    """Record the run, and return a line that says so. Under xdist, only the controller does."""
    try:
        with locked(baseline.path):
            counts = _merge(baseline, entries, remove)
    except OSError as error:
        raise DelegationSetupError(
            f"The baseline {baseline.shown_path} could not be written: {error.strerror}."
        ) from None
    return f"Baseline update: {tallied(counts) or 'nothing to record'}"


def _merge(baseline: Baseline, entries: Sequence[Entry], remove: Sequence[CaseKey]) -> Counter[str]:
    # Read again, because another run may have recorded other tests in the meantime.
    before = read_baseline(baseline.path) if baseline.path.exists() else {}
    after, versions = dict(before), releases(baseline.versions)
    counts = Counter(dict.fromkeys(("added", "changed", "unchanged"), 0))
    for entry in entries:
        if entry.check_failed or entry.outcome == "failed":
            counts["failed and not recorded"] += 1
        elif entry.baseline:
            key = entry.key
            new = after[key] = Recorded(figures_of(entry), versions)
            if key not in before:
                counts["added"] += 1
            else:
                counts["unchanged" if before[key].figures == new.figures else "changed"] += 1
    counts["removed"] = sum(after.pop(key, None) is not None for key in remove)
    if after != before:
        write_baseline(baseline.path, after)
    return counts


_NARROWING_OPTIONS = ("keyword", "lf", "delegation_layouts")
_NARROWING_KEYS = ("delegation_target", "delegation_layouts")
_WORKER_OUTPUT = "delegation_collected"


class ExistingTests:
    """Notes all tests before any is deselected, to tell those that are gone from the rest."""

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
        """The entries whose tests are gone. The run was complete, and the tests `passed` passed."""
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
        """Whether this run would have collected the test, if it still existed."""
        file = key.test.partition("::")[0]
        return file in self._files or not (self._baseline.config.rootpath / file).exists()


def _is_narrowed(config: pytest.Config) -> bool:
    overridden = config.getoption("override_ini") or ()
    return (
        any(config.getoption(name, None) for name in _NARROWING_OPTIONS)
        or any("::" in argument for argument in config.args)
        or any(pair.startswith(_NARROWING_KEYS) for pair in overridden)
    )
