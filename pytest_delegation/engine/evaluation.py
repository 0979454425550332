"""What `evaluate` returns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..numerics.measurement import Measurement
from ..records.errors import StageFailure
from ..records.result import Findings


@dataclass(frozen=True)
class Evaluation:
    findings: Findings = field(default_factory=Findings)
    # Graphs, programs and logs of the stages that ran, by file name.
    files: Mapping[str, bytes] = field(default_factory=dict)
    # The findings came from the cache.
    reused: bool = False
    # It ended in a crash, a time-out or the like, so a second try might end otherwise.
    transient: bool = False
    # What the findings' `numerics` are made from, once the cache has been passed.
    measurement: Measurement | None = None

    def held_to(self, tolerance: float | None) -> Evaluation:
        if self.measurement is None:
            return self
        numerics = self.measurement.held_to(tolerance)
        return self.with_findings(numerics=numerics).with_warnings(
            self.measurement.warnings(tolerance)
        )

    def with_findings(self, **found: Any) -> Evaluation:
        return replace(self, findings=replace(self.findings, **found))

    def with_warnings(self, warnings: Iterable[str]) -> Evaluation:
        return self.with_findings(warnings=(*self.findings.warnings, *warnings))

    def with_files(self, files: Mapping[str, bytes]) -> Evaluation:
        return replace(self, files={**self.files, **files})

    def ended_by(self, failure: StageFailure) -> Evaluation:
        return replace(self.with_findings(error=failure.error), transient=failure.transient)
