"""Two stored runs, and how they differ."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from .case_key import CaseKey
from .figures import Recorded
from .result import Change, LayerChange, VersionChange

Outcome = Literal["worse", "different", "better", "changed", "removed", "added", "same"]


@dataclass(frozen=True)
class StoredRun:
    """A baseline or a JSON report."""

    entries: Mapping[CaseKey, Recorded]
    # A line on why a case failed. Only a report has them.
    reasons: Mapping[CaseKey, str] = field(default_factory=dict)
    complete: bool = True
    narrowed_to: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class CaseDifference:
    outcome: Outcome
    # None on a side that lacks the case.
    status_before: str | None = None
    status_after: str | None = None
    reason: str | None = None
    changes: tuple[Change, ...] = ()
    worse: tuple[str, ...] = ()
    better: tuple[str, ...] = ()
    more_on_cpu: tuple[str, ...] = ()
    fewer_on_cpu: tuple[str, ...] = ()
    grown_layers: tuple[LayerChange, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Difference:
    cases: Mapping[CaseKey, CaseDifference]
    max_regression: float
    changed_versions: tuple[VersionChange, ...]
    # Figures that only one side has, in a case that passes on both.
    uncompared: tuple[str, ...]
    # Of the newer run.
    complete: bool
    narrowed_to: tuple[str, ...]

    def having(self, outcome: Outcome) -> list[CaseKey]:
        return [key for key, case in self.cases.items() if case.outcome == outcome]
