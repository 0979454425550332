"""The terminal summary, in 80 columns."""

import textwrap
from collections.abc import Iterable, Iterator

from .run import Entry, Row, Run, list_places

_WIDTH = 80
_CELL = 7
_LABEL = 17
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
    return [*_wrapped(_matrix(run)), *failures_and_verdict(run)]


def failures_and_verdict(run: Run) -> list[str]:
    lines: list[str] = []
    for failure in run.failures:
        body = str(failure.entries[0].diagnosis).splitlines()[1:]
        lines += ["-" * _WIDTH, failure.title, *(f"  in {p}" for p in failure.places(5)), *body]
    if run.failures:
        lines += ["-" * _WIDTH]
    lines += _warnings(run)
    for test, ops in run.unused_allow.items():
        lines += [f"Unused allow in {test}: no case in this run needed {', '.join(ops)}"]
    return _wrapped([*lines, f"Delegation: {run.verdict}", *run.summary])


def notices(run: Run) -> list[str]:
    """Shown even without `--delegation-report`, since they say that a pass proves little."""
    return _wrapped([*_caught(run), *_warnings(run)])


def _caught(run: Run) -> Iterator[str]:
    caught: dict[str, list[Entry]] = {}
    for entry in run.entries:
        if entry.was_caught:
            caught.setdefault(f"{entry.model} failed its check ({entry.status})", []).append(entry)
    for failure, entries in caught.items():
        yield f"Caught by the test: {failure}"
        yield from (f"  in {place}" for place in list_places(entries, 5))


def _warnings(run: Run) -> Iterator[str]:
    for warning, entries in run.warnings.items():
        yield f"Warning: {warning}"
        yield from (f"  in {place}" for place in list_places(entries, 5))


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


def _wrapped(lines: Iterable[str]) -> list[str]:
    wrapped = []
    for line in lines:
        margin = " " * min(len(line) - len(line.lstrip()) + 4, _WIDTH // 2)
        pieces = textwrap.wrap(line, _WIDTH, subsequent_indent=margin, break_on_hyphens=False)
        wrapped += pieces or [""]
    return wrapped
