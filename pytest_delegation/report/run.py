"""The records of a whole run, and the views of them that all formats share."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Literal, get_args

from ..core.faults import Status
from ..core.figures import delta, label_of
from ..core.findings import op_family
from ..core.options import LAYOUT_NAMES
from ..core.result import Result, failure_identity
from ..core.wording import Paragraph, Snippet, Verbatim, counted, tallied
from .baseline.file import NO_LAYOUT, CaseKey, describe_keys, key_of
from .failure import describe_failure, headline, paragraphs_of, signature
from .paragraphs.numerics import inferred_state

PytestOutcome = Literal["passed", "failed", "xfailed", "xpassed", "skipped"]

# What each mark in the matrix means.
LEGEND = {
    **{status.mark: status.legend for status in Status if status.mark},
    "NEW": "no entry in the baseline",
    "FAIL": "the test failed outside the check",
    "xfail": "expected failure",
    "skip": "skipped",
}
_FAILING = set(Status) - {Status.DELEGATED, Status.NOT_CHECKED}
HOW_TO_PRUNE = "To remove them, add --delegation-prune-baseline to an update of a complete run."
_NO_KERNEL = (
    "ExecuTorch has no kernel for {}, so it was not tried. "
    "The program loads only if your firmware registers one."
)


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
    # pytest's root folder. No report shows it.
    root: Path | None = None

    @property
    def key(self) -> CaseKey:
        return key_of(self.nodeid, self.target or "no target", self.index, self.root)

    @property
    def check_failed(self) -> bool:
        return self.status in _FAILING

    @property
    def was_caught(self) -> bool:
        """The check failed, and nothing that pytest prints of the test says so."""
        if not self.check_failed or (self.error and self.error.inconclusive):
            return False
        return self.outcome != "xfailed" and self.title not in str(self.message)

    @property
    def mark(self) -> str:
        if self.outcome == "failed" and not self.check_failed:
            return "FAIL"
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
        if self.check_failed:
            return describe_failure(self)
        if self.outcome == "failed":
            return f"{self.title}\n\n{self.message}"
        return None

    @property
    def title(self) -> str:
        if self.check_failed:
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
    def summary(self) -> list[str]:
        lines = self.narrowing
        if not self.complete:
            lines.append("This report is partial: the run was interrupted or stopped early.")
        if total := len(self.entries):
            lines.append(f"{counted(total, 'case')}: {tallied(self.statuses)}")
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
            allowed = entry.allowed_families
            for kernel in entry.missing_kernels:
                if op_family(kernel) in allowed:
                    needed.setdefault(_NO_KERNEL.format(kernel), []).append(entry)
        return needed

    @cached_property
    def inferred_state(self) -> dict[str, list[Entry]]:
        """An inferred state is no warning, because such a model passed a strict run before."""
        notes: dict[str, list[Entry]] = {}
        for entry in self.entries:
            if note := inferred_state(entry):
                notes.setdefault(note, []).append(entry)
        return notes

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
    hidden = len(lines) - most
    return [*lines[:most], counted(hidden, "more place")] if hidden > 0 else lines


def moved_from_baseline(run: Report) -> dict[str, list[Entry]]:
    """The cases that pass with other figures than the baseline's, by a line that says how.

    The worse come first. Only an update of the baseline lets them pass.
    """
    moved: dict[str, list[Entry]] = {}
    for direction in ("worse", "better"):
        for entry in run.entries:
            if entry.baseline and not entry.check_failed:
                names = getattr(entry.baseline, direction)
                steps = [f"{label_of(c)} {delta(c)}" for c in entry.changes if c.key in names]
                if steps:
                    line = f"{direction.capitalize()} than the baseline: {', '.join(steps)}"
                    moved.setdefault(line, []).append(entry)
    return moved


_CLEARLY_FEWER = 0.1


def cheaper_layouts(run: Report) -> dict[str, str]:
    """By test and target, a sentence on a layout that takes clearly fewer cycles than the first."""
    hints = {f"{row.name} on {row.target}": _cheaper_layout(row) for row in run.rows}
    return {place: hint for place, hint in hints.items() if hint}


def _cheaper_layout(row: Row) -> str | None:
    first, *others = row.entries
    # After a fallback, fewer cycles can mean that the CPU does more.
    if not first.estimates or first.own_status not in (Status.DELEGATED, Status.OVER_BUDGET):
        return None
    cycles = {
        str(entry.layout): entry.estimates.cycles
        for entry in others
        if entry.estimates
        and entry.own_status == Status.DELEGATED
        and len(entry.cpu_ops) <= len(first.cpu_ops)
    }
    usual = first.estimates.cycles
    least = min(cycles.values(), default=usual)
    if usual - least < max(_CLEARLY_FEWER * usual, 1):
        return None
    cheapest = [layout for layout in cycles if cycles[layout] == least]
    name = "channels_last" if "channels_last" in cheapest else cheapest[0]
    hint = (
        f"{name} takes {100 - 100 * least / usual:.0f} % fewer cycles than {first.layout} "
        f"({least:,} against {usual:,})."
    )
    other = row.cells[name]
    reordered = [
        side
        for side, theirs, ours in (
            ("input", other.program_inputs, first.program_inputs),
            ("output", other.program_outputs, first.program_outputs),
        )
        if [t and t.dim_order for t in theirs] != [t and t.dim_order for t in ours]
    ]
    if reordered:
        hint += f" The firmware then has the {' and '.join(reordered)} in another order."
    return hint


# A failure as blocks of prose and code, for the reports that are not plain text.


_LEVEL = 4


@dataclass(frozen=True)
class Block:
    # A quote keeps its lines and columns. Code is for copying, and `replaced` is what it replaces.
    kind: Literal["prose", "quote", "code", "replaced"]
    text: str
    depth: int = 0
    language: str = "text"


def blocks_of(entry: Entry) -> list[list[Block]]:
    """By paragraph, all that stands below the entry's title."""
    if entry.check_failed:
        return [list(_blocks(paragraph)) for paragraph in paragraphs_of(entry)]
    return [[Block("quote", str(entry.message))]] if entry.outcome == "failed" else []


def _blocks(paragraph: Paragraph) -> Iterator[Block]:
    for kind, parts in groupby(paragraph, type):
        if kind is Verbatim:
            lines = [str(part) for part in parts]
            yield Block("quote", textwrap.dedent("\n".join(lines)), min(map(_depth, lines)))
            continue
        for part in parts:
            if isinstance(part, Snippet):
                yield from _to_paste(part)
            elif part.strip():
                yield Block("prose", part.strip(), _depth(part))


def _to_paste(snippet: Snippet) -> Iterator[Block]:
    if snippet.replaces:
        yield Block("prose", "In place of", 1)
        yield Block("replaced", snippet.replaces, 1, snippet.language)
        yield Block("prose", "write", 1)
    yield Block("code", snippet.code, 1, snippet.language)


def _depth(line: str) -> int:
    return min((len(line) - len(line.lstrip())) // _LEVEL, 2)
