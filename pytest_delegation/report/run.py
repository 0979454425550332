"""The records of a whole run, and the views of them that all formats share."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

from ..records.case_key import NO_LAYOUT, CaseKey, describe_keys, key_of
from ..records.faults import allowed_families
from ..records.figures import lacks_entry
from ..records.layout_names import LAYOUT_NAMES
from ..records.policy import op_family
from ..records.result import Result, Status
from .failure import describe_failure, failure_identity, headline, signature
from .wording import at_most, tallied

PytestOutcome = Literal["passed", "failed", "xfailed", "xpassed", "skipped"]

LEGEND = {
    "ok": "passed",
    "CPU": "an operation fell back to the CPU",
    "WRONG": "computes wrong numbers, or would not run",
    "LOSSY": "loses too much to quantization",
    "OVER": "over budget",
    "WORSE": "worse than the baseline",
    "NEW": "no entry in the baseline",
    "ERROR": "could not be converted or checked",
    "FAIL": "the test failed outside the check",
    "xfail": "expected failure",
    "skip": "skipped",
}
_NO_KERNEL = (
    "ExecuTorch has no kernel for {}, so it was not tried. "
    "The program loads only if your firmware registers one."
)
_MARKS = {
    "fallback": "CPU",
    "mismatch": "WRONG",
    "degraded": "LOSSY",
    "over_budget": "OVER",
    "regressed": "WORSE",
    "error": "ERROR",
}


@dataclass(frozen=True, kw_only=True)
class Entry(Result):
    """One check, or one case without any, with what pytest made of its test."""

    nodeid: str
    test: str
    index: int
    outcome: PytestOutcome
    message: str | None
    # pytest's root folder. No report shows it.
    root: Path | None = None

    @property
    def key(self) -> CaseKey:
        return key_of(self.nodeid, self.target or "no target", self.index, self.root)

    @property
    def check_failed(self) -> bool:
        return self.status in _MARKS

    @property
    def was_caught(self) -> bool:
        """The check failed, and nothing that pytest prints of the test says so."""
        if not self.check_failed or (self.error and self.error.inconclusive):
            return False
        return self.outcome != "xfailed" and self.title not in str(self.message)

    @property
    def mark(self) -> str:
        if self.outcome == "failed":
            return "NEW" if lacks_entry(self) else _MARKS.get(self.status, "FAIL")
        if self.outcome == "skipped":
            return "skip"
        # A test that passes with a failed check has caught the error on purpose.
        return "ok" if self.status == "delegated" and self.outcome != "xfailed" else "xfail"

    @property
    def diagnosis(self) -> str | None:
        if self.check_failed:
            return describe_failure(self)
        if self.outcome == "failed":
            return f"{self.title}\n\n{self.message}"
        return None

    @property
    def title(self) -> str:
        if self.check_failed:
            return headline(self)
        if self.status == "delegated":
            return f"{self.model} is delegated, but the test failed"
        return "The test failed, and nothing was checked"

    @property
    def row_name(self) -> str:
        if self.layout is None and self.key.layout != NO_LAYOUT:
            # A finished program has no layout, so those of its marked test need a row each.
            return f"{self.key.test} ({self.key.layout})"
        return self.key.test


@dataclass(frozen=True)
class Row:
    name: str
    target: str
    cells: dict[str | None, Entry]

    @property
    def entries(self) -> list[Entry]:
        """In the order of the matrix, so that `given` comes first."""
        return [self.cells[layout] for layout in (*LAYOUT_NAMES, None) if layout in self.cells]

    @property
    def models(self) -> str:
        return "; ".join(dict.fromkeys(filter(None, map(signature, self.cells.values()))))

    @property
    def failed(self) -> bool:
        return any(entry.outcome == "failed" for entry in self.cells.values())


@dataclass(frozen=True)
class Failure:
    """Entries that fail in the same way. The first one's diagnosis stands for all."""

    entries: list[Entry]

    @property
    def expected(self) -> bool:
        return self.entries[0].outcome != "failed"

    @property
    def title(self) -> str:
        return f"{'Expected: ' * self.expected}{self.entries[0].title}"


@dataclass(frozen=True)
class Run:
    entries: tuple[Entry, ...]
    complete: bool
    versions: Mapping[str, str]
    # What `--delegation-layouts` asked for.
    narrowed_to: tuple[str, ...] = ()
    # What `--delegation-update-baseline` did.
    baseline_update: str | None = None
    # Entries of the baseline whose tests are gone.
    unused_entries: tuple[CaseKey, ...] = ()

    @cached_property
    def statuses(self) -> dict[str, int]:
        counts = Counter(entry.status for entry in self.entries)
        return {status: counts[status] for status in get_args(Status)}

    @cached_property
    def outcomes(self) -> dict[str, int]:
        counts = Counter(entry.outcome for entry in self.entries)
        return {outcome: counts[outcome] for outcome in get_args(PytestOutcome)}

    @property
    def verdict(self) -> str:
        if self.outcomes["failed"]:
            return "failed"
        if not self.complete:
            return "partial"
        return "passed" if len(self.entries) > self.statuses["not_checked"] else "nothing checked"

    @property
    def narrowing(self) -> list[str]:
        text = f"This run was narrowed by --delegation-layouts={','.join(self.narrowed_to)}."
        return [text] if self.narrowed_to else []

    @property
    def summary(self) -> list[str]:
        lines = self.narrowing
        if not self.complete:
            lines.append("This report is partial: the run was interrupted or stopped early.")
        if total := len(self.entries):
            lines.append(f"{total} case{'s' * (total != 1)}: {tallied(self.statuses)}")
            lines.append(f"Outcomes: {tallied(self.outcomes)}")
        else:
            lines.append("No test marked fully_delegated ran, so nothing was checked.")
        if reused := sum(entry.reused for entry in self.entries):
            lines.append(f"{reused} reused an equal lowering (marked *)")
        return [*lines, self.baseline_update] if self.baseline_update else lines

    @cached_property
    def layouts(self) -> list[str | None]:
        """The matrix's columns. None is for marked tests that could not be given a layout."""
        used = {entry.layout for entry in self.entries}
        return [layout for layout in (*LAYOUT_NAMES, None) if layout in used]

    @cached_property
    def rows(self) -> list[Row]:
        rows: dict[tuple[str, str], Row] = {}
        for entry in self.entries:
            key = entry.row_name, entry.target or "no target"
            rows.setdefault(key, Row(*key, {})).cells[entry.layout] = entry
        return list(rows.values())

    @cached_property
    def legend(self) -> dict[str, str]:
        used = {entry.mark for entry in self.entries}
        return {mark: meaning for mark, meaning in LEGEND.items() if mark in used}

    @cached_property
    def failures(self) -> list[Failure]:
        """Each distinct failure once, the unexpected ones first."""
        groups: dict[object, list[Entry]] = {}
        for entry in self.entries:
            if entry.check_failed or entry.outcome == "failed":
                identity = failure_identity(entry) if entry.check_failed else entry.diagnosis
                groups.setdefault((identity, entry.outcome == "failed"), []).append(entry)
        return sorted(map(Failure, groups.values()), key=lambda failure: failure.expected)

    @cached_property
    def warnings(self) -> dict[str, list[Entry]]:
        warned: dict[str, list[Entry]] = {}
        for entry in self.entries:
            for warning in entry.warnings:
                warned.setdefault(warning, []).append(entry)
        return warned

    @cached_property
    def kernels_to_bring(self) -> dict[str, list[Entry]]:
        """A sentence for each allowed op without a kernel.

        It is no warning, because a team that has such a kernel could never pass a strict run.
        """
        needed: dict[str, list[Entry]] = {}
        for entry in self.entries:
            allowed = allowed_families(entry)
            for kernel in entry.missing_kernels:
                if op_family(kernel) in allowed:
                    needed.setdefault(_NO_KERNEL.format(kernel), []).append(entry)
        return needed

    @cached_property
    def unused_allow(self) -> dict[str, list[str]]:
        """By test, the allowed ops that no case needed, if all of its cases were lowered."""
        if self.narrowed_to:
            return {}
        tests: dict[str, list[Entry]] = {}
        for entry in self.entries:
            tests.setdefault(entry.test, []).append(entry)
        unused = {}
        for test, entries in tests.items():
            needed = {op_family(op.op) for entry in entries for op in entry.cpu_ops}
            spare = sorted({op for entry in entries for op in entry.allow} - needed)
            if spare and all(entry.delegates is not None for entry in entries):
                unused[test] = spare
        return unused


def list_places(entries: Iterable[Entry], most: int) -> list[str]:
    lines = describe_keys(
        CaseKey(e.row_name, e.target or "", e.layout or NO_LAYOUT) for e in entries
    )
    return at_most(lines, most)
