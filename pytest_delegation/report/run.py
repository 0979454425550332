"""The records of a whole run, and the views of them that all formats share."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

from ..core.faults import Status
from ..core.findings import op_family
from ..core.options import LAYOUT_NAMES
from ..core.result import CHECKS, Result, failure_identity
from ..core.wording import counted, tallied
from .baseline.file import NO_LAYOUT, CaseKey, describe_keys, key_of
from .failure import describe_failure, headline, signature

PytestOutcome = Literal["passed", "failed", "xfailed", "xpassed", "skipped"]

# What each mark in the matrix means.
LEGEND = {
    **{status.mark: status.legend for status in Status if status.mark},
    "NEW": "no entry in the baseline",
    "WARN": "a warning failed it in a strict run",
    "FAIL": "the test failed outside the check",
    "xfail": "expected failure",
    "skip": "skipped",
}
_FAILING = set(Status) - {Status.DELEGATED, Status.NOT_CHECKED}


def word_for(mark: str) -> str:
    return next((str(status) for status in Status if status.mark == mark), mark)


@dataclass(frozen=True, kw_only=True)
class Entry(Result):
    """One check, or one case without any, with what pytest made of its test."""

    nodeid: str
    test: str
    index: int
    outcome: PytestOutcome
    message: str | None
    # No report shows the next two. The first is pytest's root folder.
    root: Path | None = None
    # This check's error is all that pytest has to say of the test's failure.
    was_raised: bool = False

    @property
    def key(self) -> CaseKey:
        return key_of(self.nodeid, self.target or "no target", self.index, self.root)

    @property
    def check_failed(self) -> bool:
        return self.status in _FAILING

    @property
    def is_diagnosed(self) -> bool:
        """The check failed, or a strict run has failed its warnings."""
        return self.check_failed or (self.passed and self.was_raised)

    @property
    def identity(self) -> object:
        """Equal for failures that need to be read only once."""
        if self.check_failed:
            return failure_identity(self)
        if self.is_diagnosed:
            return self.model, self.target, tuple(self.unaccepted_warnings)
        return self.diagnosis

    @property
    def was_caught(self) -> bool:
        """The check failed, and nothing that pytest prints of the test says so."""
        if not self.check_failed or (self.error and self.error.inconclusive):
            return False
        return self.outcome != "xfailed" and self.title not in str(self.message)

    @property
    def mark(self) -> str:
        if self.outcome == "failed" and not self.check_failed:
            return "WARN" if self.is_diagnosed else "FAIL"
        if self.outcome == "failed":
            return "NEW" if self.lacks_entry else self.status.mark
        if self.outcome == "skipped":
            return "skip"
        # A test that passes with a failed check has caught the error on purpose.
        return self.status.mark if self.passed and self.outcome != "xfailed" else "xfail"

    @property
    def word(self) -> str:
        """The mark where there is room for a word. A status has the one that the summary counts."""
        return word_for(self.mark)

    def starred(self, text: str) -> str:
        """The reports put a star on a case whose findings were reused."""
        return f"{text}*" if self.reused else text

    @property
    def diagnosis(self) -> str | None:
        if self.is_diagnosed:
            return describe_failure(self)
        if self.outcome == "failed":
            return f"{self.title}\n\n{self.message}"
        return None

    @property
    def title(self) -> str:
        if self.is_diagnosed:
            return headline(self)
        if self.passed:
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
        """The entries in the order of the matrix's columns, so that `given` comes first."""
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
        title = self.entries[0].title
        return f"Expected: {title}" if self.expected else title

    @property
    def places(self) -> list[str]:
        """The first few tests and targets that have this failure, and a count of the rest."""
        return first_places(places_of(self.entries), 5)

    @property
    def others(self) -> str:
        """What follows the first entry's name."""
        more = len(self.entries) - 1
        fail = "fails" if more == 1 else "fail"
        return f", and {counted(more, 'more case')} that {fail} in the same way" if more else ""


@dataclass(frozen=True)
class Report:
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
        return {str(status): counts[status] for status in Status}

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
        return (
            "passed" if len(self.entries) > self.statuses[Status.NOT_CHECKED] else "nothing checked"
        )

    @property
    def narrowing(self) -> list[str]:
        text = f"This run was narrowed by --delegation-layouts={','.join(self.narrowed_to)}."
        return [text] if self.narrowed_to else []

    @property
    def caveats(self) -> list[str]:
        """What limits the verdict. Every report has these lines right below it."""
        lines = self.narrowing
        if not self.complete:
            lines.append("This report is partial: the run was interrupted or stopped early.")
        if not self.entries:
            lines.append("No test marked fully_delegated ran, so nothing was checked.")
        return [*lines, *self.coverage]

    @cached_property
    def coverage(self) -> list[str]:
        """What the passes were checked for, and what not."""
        if not (passes := [entry for entry in self.entries if entry.passed]):
            return []

        def among(count: int) -> str:
            return f" ({count} of {len(passes)} passes)" if count < len(passes) else ""

        gaps = Counter(gap for entry in passes for gap in entry.why_not_checked.items())
        checked = [
            label
            for name, label in CHECKS.items()
            if any(name not in entry.not_checked for entry in passes)
        ]
        limits = {
            "budgets": sum(bool(entry.budgets) for entry in passes),
            "baseline": sum(bool(entry.baseline and entry.baseline.has_entry) for entry in passes),
        }
        checked += [name + among(count) for name, count in limits.items() if count]
        unset = ", ".join(name for name, count in limits.items() if not count)
        return [
            f"Checked: {', '.join(checked)}." + (f" Not set: {unset}." if unset else ""),
            *(
                f"Not checked: {CHECKS[name]}{among(count)}, since {reason}."
                for (name, reason), count in gaps.items()
            ),
        ]

    @property
    def counts(self) -> list[str]:
        cases = f"{counted(len(self.entries), 'case')}: {tallied(self.statuses)}"
        return [cases, f"Outcomes: {tallied(self.outcomes)}"] if self.entries else []

    @property
    def summary(self) -> list[str]:
        lines = [*self.caveats, *self.counts]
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
                groups.setdefault((entry.identity, entry.outcome == "failed"), []).append(entry)
        return sorted(map(Failure, groups.values()), key=lambda failure: failure.expected)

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


def places_of(entries: Iterable[Entry]) -> list[str]:
    """One line for each test and target, with the layouts."""
    keys = (CaseKey(e.row_name, e.target or "", e.layout or NO_LAYOUT) for e in entries)
    return describe_keys(keys)


def first_places(places: Sequence[str], most: int) -> list[str]:
    hidden = len(places) - most
    return [*places[:most], counted(hidden, "more place")] if hidden > 0 else list(places)
