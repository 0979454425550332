"""Find each check's entry in the baseline. Under xdist, every worker does."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from ...api.versions import installed_versions
from ...gate.baseline import Reference, hold_against
from ...records.case_key import CaseKey, key_of
from ...records.errors import DelegationSetupError
from ...records.policy import Policy
from ...records.result import Result
from ...stored.baseline import Entries, read_baseline, require_not_read_only
from ..payload import function_id

_IN_SHARED_FIXTURE = (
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
        self, item: pytest.Item, policy: Policy, earlier: Sequence[Result]
    ) -> Callable[[Result], Result]:
        """For the checks of one test. `earlier` is the list that grows by their results."""

        def against_baseline(result: Result) -> Result:
            reference = Reference(
                entry=self.entries.get(self.key(item.nodeid, str(result.target), len(earlier))),
                versions=self.versions,
                command=self._update_command(item),
                updating=self.updating,
            )
            return hold_against(result, reference, policy)

        return against_baseline

    def _update_command(self, item: pytest.Item) -> str:
        words = ["pytest", f"{self._shown(item.path)}::{function_id(item).partition('::')[2]}"]
        # These decide the tests' ids.
        for flag, option in (("-c", "inifilename"), ("--rootdir", "rootdir")):
            if value := self.config.getoption(option):
                words += [flag, value]
        words += [f"--delegation-baseline={self.shown_path}", "--delegation-update-baseline"]
        return shlex.join(words)


def open_baseline(config: pytest.Config, path: Path, *, updating: bool) -> Baseline:
    exists = os.path.exists(path)  # noqa: PTH110 (Path.exists raises without permission)
    if not exists and not updating:
        raise DelegationSetupError(
            f"The baseline {path} does not exist. To record it, run the same command with "
            "--delegation-update-baseline, and commit the file."
        )
    if exists and updating:
        require_not_read_only(path)
    return Baseline(
        path=path,
        updating=updating,
        entries=read_baseline(path) if exists else {},
        versions=installed_versions(),
        config=config,
    )


def note_shared_fixture(result: Result) -> Result:
    return replace(result, warnings=(*result.warnings, _IN_SHARED_FIXTURE))
