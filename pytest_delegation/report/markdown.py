"""The Markdown report, small enough for a pull-request comment."""

import html
import re
from collections.abc import Iterable

from .run import Entry, Failure, Row, Run, list_places

# GitHub takes 65,536 characters in a comment, and 1 MiB in a step summary.
_MATRIX_BYTES = 24_000
_FAILURE_BYTES = 30_000
_NOTE_BYTES = 4_000
_MAX_DIAGNOSIS = 4_000


def render(run: Run) -> str:
    parts = [f"## Delegation: {run.verdict}", "\n".join(f"- {line}" for line in run.summary)]
    if run.rows:
        parts += [_matrix(run), "; ".join(f"`{m}`: {text}" for m, text in run.legend.items())]
    failures = [f"{_folded(failure)}\n" for failure in run.failures]
    warnings = [
        f"- {_code(warning)} in {', '.join(map(_code, list_places(entries, 3)))}"
        for warning, entries in run.warnings.items()
    ]
    unused = [
        f"- {_code(test)}: no case in this run needed {', '.join(map(_code, ops))}"
        for test, ops in run.unused_allow.items()
    ]
    for heading, items, room in (
        ("Failures", failures, _FAILURE_BYTES),
        ("Warnings", warnings, _NOTE_BYTES),
        ("Unused `allow` entries", unused, _NOTE_BYTES),
    ):
        if items:
            parts += [f"### {heading}", _fitted(items, room)]
    return "\n\n".join(parts) + "\n"


def _matrix(run: Run) -> str:
    headings = ["Test", "Model", "Target", *(layout or "no layout" for layout in run.layouts)]
    lines = [(row, _row(row, run)) for row in run.rows]
    if sum(_size(line) for _, line in lines) > _MATRIX_BYTES:
        lines.sort(key=lambda pair: not pair[0].failed)
    rows = _fitted([line for _, line in lines], _MATRIX_BYTES)
    return "\n".join([_table_line(headings), _table_line(["---"] * len(headings)), rows])


def _row(row: Row, run: Run) -> str:
    names = [_code(text).replace("|", r"\|") for text in (row.name, row.models, row.target)]
    return _table_line([*names, *(_cell(row.cells.get(layout)) for layout in run.layouts)])


def _cell(entry: Entry | None) -> str:
    if entry is None:
        return ""
    mark = f"**{entry.mark}**" if entry.outcome == "failed" else entry.mark
    return mark + r"\*" * entry.reused


def _table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _folded(failure: Failure) -> str:
    body = str(failure.entries[0].diagnosis).partition("\n")[2]
    text = "\n".join([*(f"in {place}" for place in failure.places(5)), body])[:_MAX_DIAGNOSIS]
    fence = _backticks(text, at_least=3)
    count = len(failure.entries)
    title = html.escape(" ".join(failure.title.split()))
    summary = f"<summary>{title}{f', and {count - 1} alike' * (count > 1)}</summary>"
    return f"<details>\n{summary}\n\n{fence}text\n{text}\n{fence}\n\n</details>"


def _code(text: str) -> str:
    text = " ".join(text.splitlines())
    fence = _backticks(text, at_least=1)
    padding = " " * ("`" in text)
    return f"{fence}{padding}{text}{padding}{fence}" if text else ""


def _backticks(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def _fitted(items: list[str], room: int) -> str:
    for count, item in enumerate(items):
        room -= _size(item)
        if room < 0:
            note = f"\n{len(items) - count} more are left out; the HTML and JSON reports have all."
            return "\n".join([*items[:count], note])
    return "\n".join(items)


def _size(line: str) -> int:
    return len(line.encode(errors="backslashreplace")) + 1
