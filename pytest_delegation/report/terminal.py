"""The terminal summary, in 80 columns."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator

from ..core.figures import FIGURES
from ..core.wording import Paragraph, Verbatim, at_most, counted
from .baseline.file import describe_keys
from .failure import as_lines, failure_body
from .figures import BY_TEST, FigureTable
from .run import (
    HOW_TO_PRUNE,
    Entry,
    Report,
    Row,
    cheaper_layouts,
    list_places,
    moved_from_baseline,
    word_for,
)

_WIDTH = 80
_CELL = 7
_LABEL = 17
_MOST_MOVED = 10
_WIDTH_BY_UNIT = {"cycles": 12, "bytes": 11, "decibels": 9, "share": 10}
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


def render(run: Report) -> list[str]:
    return [
        *_wrapped([*_matrix(run), *_figures(run)]),
        *failures_and_verdict(run),
        *not_cached(run),
    ]


def failures_and_verdict(run: Report) -> list[str]:
    lines: list[str] = []
    for failure in run.failures:
        first = failure.entries[0]
        body = failure_body(first) if first.check_failed else ["", *str(first.message).splitlines()]
        lines += ["-" * _WIDTH, *_note(failure.title, failure.entries), *body]
    if run.failures:
        lines += ["-" * _WIDTH]
    lines += [*_warnings(run), *_against_baseline(run)]
    for place, hint in cheaper_layouts(run).items():
        lines += [f"Cheaper layout: {hint}", Verbatim(f"  in {place}")]
    for test, ops in run.unused_allow.items():
        lines += [
            f"Unused allow: no case in this run needed {', '.join(ops)}",
            Verbatim(f"  in {test}"),
        ]
    return _wrapped([*lines, f"Delegation: {run.verdict}", *run.summary])


def paragraphs(some: Iterable[Paragraph]) -> list[str]:
    return _wrapped(type(line)(line[2:]) for line in as_lines(some))


def notices(run: Report) -> list[str]:
    """What is shown even without `--delegation-report`, since a bare pass would hide it."""
    update = [run.baseline_update] if run.baseline_update else []
    lines = [*_caught(run), *_warnings(run), *_against_baseline(run), *update]
    return _wrapped([*lines, *not_cached(run), *run.narrowing])


def not_cached(run: Report) -> Iterator[str]:
    """One line, with the reason of the most cases. Those with an error have greater worries."""
    reasons = Counter(entry.not_cached for entry in run.entries if not entry.error)
    del reasons[None]
    for reason, count in reasons.most_common(1):
        others = reasons.total() - count
        more = f" (and {others} for other reasons: see not_cached in the JSON report)"
        yield Verbatim(f"Not cached, {counted(count, 'case')}: {reason}{more if others else ''}")


def _note(text: str, entries: list[Entry]) -> list[str]:
    return [text, *(Verbatim(f"  in {place}") for place in list_places(entries, 5))]


def _caught(run: Report) -> Iterator[str]:
    caught: dict[str, list[Entry]] = {}
    for entry in run.entries:
        if entry.was_caught:
            caught.setdefault(f"{entry.model} failed its check ({entry.status})", []).append(entry)
    for failure, entries in caught.items():
        yield from _note(f"Caught by the test: {failure}", entries)


def _warnings(run: Report) -> Iterator[str]:
    for warning, entries in run.warnings.items():
        yield from _note(f"Warning: {warning}", entries)
    for sentence, entries in (run.kernels_to_bring | run.inferred_state).items():
        yield from _note(sentence, entries)


def _against_baseline(run: Report) -> Iterator[str]:
    moved = list(moved_from_baseline(run).items())
    for line, entries in moved[:_MOST_MOVED]:
        yield from _note(line, entries)
    if len(moved) > _MOST_MOVED:
        yield f"and {len(moved) - _MOST_MOVED} more changes; the HTML and JSON reports have all."
    if run.unused_entries:
        yield "The tests of these entries in the baseline are gone:"
        places = at_most(describe_keys(run.unused_entries), _MOST_MOVED)
        yield from (Verbatim(f"  {place}") for place in places)
        yield HOW_TO_PRUNE


def _figures(run: Report) -> Iterator[str]:
    table = FigureTable(run)
    # There is no room for a column for each budget that is missed.
    columns = [name for name in table.columns if name in BY_TEST]

    def line(label: str, cells: Iterable[str]) -> str:
        figures = map(FIGURES.__getitem__, columns)
        widths = (max(_WIDTH_BY_UNIT.get(each.unit, 8), len(each.label) + 1) for each in figures)
        texts = (f" {cell}".rjust(width) for cell, width in zip(cells, widths, strict=True))
        return Verbatim((label.ljust(_LABEL + 2) + "".join(texts)).rstrip())

    if not table.rows:
        return
    yield from ["", line("", (FIGURES[name].label for name in columns))]
    previous = None
    for each in table.rows:
        if each.row is not previous:
            yield Verbatim(f"{each.row.name} on {each.row.target}")
        previous = each.row
        cells = [each.cells[name] for name in columns]
        yield line(f"  {each.layouts}", (cell.value or "-" for cell in cells))
        if each.has_baseline:
            yield line("    to baseline", (cell.change for cell in cells))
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
