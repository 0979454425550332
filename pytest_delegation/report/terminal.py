"""The terminal summary, in 80 columns."""

import textwrap
from collections.abc import Container, Iterable, Iterator

from ..records.case_key import describe_keys
from .cheaper_layouts import cheaper_layouts
from .figure_table import NOTE, FigureTable
from .figures import LABELS
from .fixes import code_lines
from .moved import moved_from_baseline
from .run import Entry, Row, Run, list_places

_WIDTH = 80
_CELL = 7
_LABEL = 17
_MOST_MOVED = 10
_FIGURE_WIDTHS = {"cycles": 12, "ram_bytes": 11, "pte_bytes": 11, "sqnr_db": 9, "agreement": 10}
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


def render(run: Run) -> list[str]:
    return [*_wrapped([*_matrix(run), *_figures(run)]), *failures_and_verdict(run)]


def failures_and_verdict(run: Run) -> list[str]:
    lines: list[str] = []
    for failure in run.failures:
        body = str(failure.entries[0].diagnosis).splitlines()[1:]
        lines += ["-" * _WIDTH, *_note(failure.title, failure.entries), *body]
    if run.failures:
        lines += ["-" * _WIDTH]
    lines += [*_warnings(run), *_against_baseline(run)]
    for place, hint in cheaper_layouts(run).items():
        lines += [f"Cheaper layout: {hint}", f"  in {place}"]
    for test, ops in run.unused_allow.items():
        lines += [f"Unused allow in {test}: no case in this run needed {', '.join(ops)}"]
    code = {line for failure in run.failures for line in code_lines(failure.entries[0])}
    return _wrapped([*lines, f"Delegation: {run.verdict}", *run.summary], code)


def notices(run: Run) -> list[str]:
    """Shown even without `--delegation-report`, since a bare pass would hide them."""
    update = [run.baseline_update] if run.baseline_update else []
    return _wrapped(
        [*_caught(run), *_warnings(run), *_against_baseline(run), *update, *run.narrowing]
    )


def _note(text: str, entries: list[Entry]) -> list[str]:
    return [text, *(f"  in {place}" for place in list_places(entries, 5))]


def _caught(run: Run) -> Iterator[str]:
    caught: dict[str, list[Entry]] = {}
    for entry in run.entries:
        if entry.was_caught:
            caught.setdefault(f"{entry.model} failed its check ({entry.status})", []).append(entry)
    for failure, entries in caught.items():
        yield from _note(f"Caught by the test: {failure}", entries)


def _warnings(run: Run) -> Iterator[str]:
    for warning, entries in run.warnings.items():
        yield from _note(f"Warning: {warning}", entries)
    for sentence, entries in run.kernels_to_bring.items():
        yield from _note(sentence, entries)


def _against_baseline(run: Run) -> Iterator[str]:
    moved = list(moved_from_baseline(run).items())
    for line, entries in moved[:_MOST_MOVED]:
        yield from _note(line, entries)
    if len(moved) > _MOST_MOVED:
        yield f"and {len(moved) - _MOST_MOVED} more changes; the HTML and JSON reports have all."
    if run.unused_entries:
        yield "The tests of these entries in the baseline are gone. Delete them from the file:"
        yield from (f"  {place}" for place in describe_keys(run.unused_entries))


def _figures(run: Run) -> Iterator[str]:
    table = FigureTable(run)

    def line(label: str, cells: Iterable[str]) -> str:
        widths = (_FIGURE_WIDTHS.get(name, 8) for name in table.columns)
        texts = (f" {cell}".rjust(width) for cell, width in zip(cells, widths, strict=True))
        return (label.ljust(_LABEL + 2) + "".join(texts)).rstrip()

    if not table.rows:
        return
    yield from ["", line("", (LABELS[name] for name in table.columns))]
    previous = None
    for each in table.rows:
        if each.row is not previous:
            yield f"{each.row.name} on {each.row.target}"
        previous = each.row
        cells = [each.cells[name] for name in table.columns]
        yield line(f"  {each.layouts}", (cell.value or "-" for cell in cells))
        if each.has_baseline:
            yield line("    to baseline", (cell.change for cell in cells))
    yield from [NOTE, ""]


def _matrix(run: Run) -> Iterator[str]:
    layouts = [layout for layout in run.layouts if layout]
    if not run.rows:
        return
    for line in (0, 1) if layouts else ():
        yield _line("", (_HEADINGS.get(layout, ("", layout))[line] for layout in layouts))
    previous = None
    for row in run.rows:
        if (row.name, row.models) != previous:
            yield row.name
            yield from [f"  {row.models}"] if row.models else []
        previous = row.name, row.models
        yield from _cells(row, layouts)
    yield ""
    yield "; ".join(f"{mark}: {meaning}" for mark, meaning in run.legend.items())


def _cells(row: Row, layouts: list[str]) -> Iterator[str]:
    label = f"  {row.target}"
    if len(label) >= _LABEL:
        yield label
        label = ""
    if entry := row.cells.get(None):
        yield _line(label, [entry.mark, "(no layout)"])
    else:
        entries = map(row.cells.get, layouts)
        yield _line(label, (f"{e.mark}{'*' * e.reused}" if e else "." for e in entries))


def _line(label: str, cells: Iterable[str]) -> str:
    return (label.ljust(_LABEL) + "".join(cell.ljust(_CELL) for cell in cells)).rstrip()


def _wrapped(lines: Iterable[str], code: Container[str] = ()) -> list[str]:
    wrapped = []
    for line in lines:
        # Commands and code stay whole, so that they can be pasted.
        if line.strip() in code or line.endswith(" --delegation-update-baseline"):
            wrapped.append(line)
            continue
        margin = " " * min(len(line) - len(line.lstrip()) + 4, _WIDTH // 2)
        pieces = textwrap.wrap(line, _WIDTH, subsequent_indent=margin, break_on_hyphens=False)
        wrapped += pieces or [""]
    return wrapped
