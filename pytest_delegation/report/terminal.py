"""The terminal summary. Its prose is wrapped at 80 columns."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from ..core.figures import FIGURES
from ..core.wording import Paragraph, Table, Verbatim, counted
from .failure import as_lines, paragraphs_of
from .figures import BY_TEST, Cell, FigureTable, cells_of
from .notes import Section, cheaper_layout, notes_on, notices_of, sections_of, unused_allow
from .run import Entry, Failure, Report, Row, first_places, word_for

_WIDTH = 80
_CELL = 7
_LABEL = 17
# A longer name of a test moves its own figures to the right, and no other test's.
_LONGEST_NAME = 50
_MOST_NOTES = 10
_HEADINGS = {
    "contiguous": ("conti-", "guous"),
    "permute": ("per-", "mute"),
    "repacked": ("re-", "packed"),
    "channels_last": ("chan.", "last"),
    "transpose": ("trans-", "pose"),
    "batch_slice": ("batch", "slice"),
    "crop_slice": ("crop", "slice"),
    "step_slice": ("step", "slice"),
}


def render(run: Report, *, verbose: bool = False) -> list[str]:
    tables = [*_matrix(run), *_figures(run)] if verbose else _tests(run)
    return [*_wrapped(tables), *failures_and_verdict(run, verbose=verbose), *not_cached(run)]


def failures_and_verdict(run: Report, *, verbose: bool = False) -> list[str]:
    lines: list[str] = []
    for failure in run.failures:
        if verbose or not failure.expected:
            lines += ["-" * _WIDTH, *failure_lines(failure)]
    lines += ["-" * _WIDTH] if lines else []
    if verbose:
        return _wrapped([*lines, *_notes(sections_of(run)), _verdict(run), *run.summary])
    lines += _notes([*_unexpected_notices(run), unused_allow(run)])
    counts = [] if all(entry.mark == "ok" for entry in run.entries) else run.counts
    update = filter(None, [run.baseline_update])
    return _wrapped([*lines, _verdict(run), *run.caveats, *counts, *update])


def _verdict(run: Report) -> str:
    return f"Delegation: {run.verdict}"


def failure_lines(failure: Failure) -> list[str]:
    """The text lacks the warnings, which the notes list once for the whole run."""
    first = failure.entries[0]
    body = ["", *str(first.message).splitlines()]
    if first.is_diagnosed:
        body = as_lines(paragraphs_of(first, with_warnings=False))
        body += ["", "  The warnings of this case are listed below."] if first.warnings else []
    return [Verbatim(failure.title), *_places(failure.places), *body]


def paragraphs(some: Iterable[Paragraph]) -> list[str]:
    return _wrapped(type(line)(line[2:]) for line in as_lines(some))


def notices(run: Report) -> list[str]:
    """What is shown even without `--delegation-report`, since a bare pass would hide it."""
    caught = Section("Caught", notes_on(run.entries, _caught), "Caught by the test: ")
    lines = [*_notes([caught, *_unexpected_notices(run)]), *filter(None, [run.baseline_update])]
    return _wrapped([*lines, *not_cached(run), *run.narrowing])


def not_cached(run: Report) -> Iterator[str]:
    """One line, with the reason of the most cases. Those with an error have greater worries."""
    reasons = Counter(entry.not_cached for entry in run.entries if not entry.error)
    del reasons[None]
    for reason, count in reasons.most_common(1):
        others = reasons.total() - count
        more = f" (and {others} for other reasons: see not_cached in the JSON report)"
        yield Verbatim(f"Not cached, {counted(count, 'case')}: {reason}{more if others else ''}")


def _caught(entry: Entry) -> list[str]:
    return [f"{entry.model} failed its check ({entry.status})"] if entry.was_caught else []


def _unexpected_notices(run: Report) -> list[Section]:
    """Nobody needs the warnings of a case that is expected to fail."""
    entries = tuple(entry for entry in run.entries if entry.outcome != "xfailed")
    return notices_of(replace(run, entries=entries))


def _notes(sections: Iterable[Section]) -> Iterator[str]:
    for section in sections:
        # No warning is left out, since it may be all that a failure of a strict run has to show.
        notes = list(section.notes.items())[: None if section.is_warning else _MOST_NOTES]
        for text, places in notes:
            yield from f"{section.lead}{text}".splitlines()
            yield from _places(first_places(places, section.most_places))
        if hidden := len(section.notes) - len(notes):
            yield f"and {hidden} more; the HTML and JSON reports have all."


def _places(places: Sequence[str]) -> list[str]:
    return [Verbatim(f"  in {place}") for place in places]


# One line for each test and target.


def _tests(run: Report) -> list[str]:
    """The first group's title shares its line with the columns' headings."""
    groups: dict[str, list[list[str]]] = {}
    for row in run.rows:
        file, _, name = row.name.partition("::")
        cells = dict(zip(BY_TEST, cells_of(_shown_entry(row), BY_TEST), strict=True))
        # The name of an output would widen its column for all tests.
        output, cells["sqnr_db"] = cells["sqnr_db"].of, replace(cells["sqnr_db"], of="")
        remarks = "; ".join(filter(None, (_outcomes(row), output and f"SQNR of {output}")))
        figures = map(_with_change, cells.values())
        line = [f"  {name or file}", _passing_layouts(row), *figures, remarks]
        groups.setdefault(f"{file}, {row.target}", []).append(line)
    if not groups:
        return []
    head = ["Layouts", *map(_heading, BY_TEST), ""]
    rows = [line[1:] for lines in groups.values() for line in lines]
    heading, *aligned = Table(head, rows, words=(len(head) - 1,)).lines()
    names = [line[0] for lines in groups.values() for line in lines]
    first_title = next(iter(groups))
    width = max((len(n) for n in (first_title, *names) if len(n) <= _LONGEST_NAME), default=0)
    lines = [] if len(first_title) <= width else [" " * width + heading]
    for title, own in groups.items():
        lines.append(title if lines else title.ljust(width) + heading)
        lines += [line[0].ljust(width) + aligned.pop(0) for line in own]
    return [*map(Verbatim, lines)]


def _heading(name: str) -> str:
    return "Cycles, est." if name == "cycles" else FIGURES[name].heading


def _shown_entry(row: Row) -> Entry:
    """The figures are those of the first layout that passes, or else of the first with any."""
    return min(row.entries, key=lambda entry: (not entry.passed, entry.memory is None))


def _with_change(cell: Cell) -> str:
    return cell.text if cell.change in ("", "same") else f"{cell.text} ({cell.change})"


def _passing_layouts(row: Row) -> str:
    passing = sum(entry.mark == "ok" for entry in row.entries)
    return "-" if None in row.cells else f"{passing} of {len(row.entries)}"


def _outcomes(row: Row) -> str:
    """How the layouts fail. They are named only where they differ."""
    layouts: dict[str, list[str]] = {}
    for entry in row.entries:
        if entry.mark != "ok":
            is_expected = entry.mark == "xfail" and entry.check_failed
            word = f"xfail ({entry.status})" if is_expected else entry.word
            layouts.setdefault(word, []).append(str(entry.layout))
    if not layouts:
        return cheaper.saving if (cheaper := cheaper_layout(row)) else ""
    return "; ".join(
        word if len(names) == len(row.entries) else f"{word}: {', '.join(names)}"
        for word, names in layouts.items()
    )


# What -v shows in its place: each layout's outcome, and the figures of those that stand out.


def _figures(run: Report) -> Iterator[str]:
    table = FigureTable(run)
    if not table.rows:
        return
    # There is no room for a column for each budget that is missed.
    columns = [name for name in table.columns if name in BY_TEST]
    rows = []
    for each in table.rows:
        rows.append([each.layouts, *(each.cells[name].text or "-" for name in columns)])
        if each.has_baseline:
            rows.append(["  to baseline", *(each.cells[name].change for name in columns)])
    lines = iter(Table(["", *(FIGURES[name].label for name in columns)], rows, words=(0,)).lines())
    yield from ["", next(lines)]
    previous = None
    for each in table.rows:
        if each.row is not previous:
            yield Verbatim(f"{each.row.name} on {each.row.target}")
        previous = each.row
        yield from islice(lines, 1 + each.has_baseline)
        if each.missed:
            yield f"    misses {', '.join(each.missed)}"
    yield from [table.note, ""]


def _matrix(run: Report) -> Iterator[str]:
    layouts = [layout for layout in run.layouts if layout]
    if not run.rows:
        return
    for line in (0, 1) if layouts else ():
        yield _line("", (_HEADINGS.get(layout, ("", layout))[line] for layout in layouts))
    previous = None
    for row in run.rows:
        if (row.name, row.models) != previous:
            yield Verbatim(row.name)
            yield from [f"  {row.models}"] if row.models else []
        previous = row.name, row.models
        yield from _cells(row, layouts)
    yield ""
    # The summary counts by status, for which the columns are too narrow.
    yield "; ".join(
        f"{mark}: {meaning}" if word_for(mark) == mark else f"{mark} ({word_for(mark)}): {meaning}"
        for mark, meaning in run.legend.items()
    )


def _cells(row: Row, layouts: list[str]) -> Iterator[str]:
    label = f"  {row.target}"
    if len(label) >= _LABEL:
        yield label
        label = ""
    if entry := row.cells.get(None):
        yield _line(label, [entry.mark, "(no layout)"])
    else:
        entries = map(row.cells.get, layouts)
        yield _line(label, (entry.starred(entry.mark) if entry else "." for entry in entries))


def _line(label: str, cells: Iterable[str]) -> str:
    return (label.ljust(_LABEL) + "".join(cell.ljust(_CELL) for cell in cells)).rstrip()


def _wrapped(lines: Iterable[str]) -> list[str]:
    wrapped: list[str] = []
    for line in lines:
        if isinstance(line, Verbatim):
            wrapped.append(line)
            continue
        margin = " " * min(len(line) - len(line.lstrip()) + 4, _WIDTH // 2)
        pieces = textwrap.wrap(
            line, _WIDTH, subsequent_indent=margin, break_long_words=False, break_on_hyphens=False
        )
        wrapped += pieces or [""]
    return wrapped
