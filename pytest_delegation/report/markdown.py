"""The Markdown report, small enough for a pull-request comment."""

import html
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from ..core.figures import FIGURES
from ..core.wording import backticks, code, code_cell, table_head, table_line
from .baseline.file import describe_keys
from .figures import Cell, FigureRow, FigureTable
from .run import (
    Block,
    Entry,
    Failure,
    Report,
    Row,
    blocks_of,
    cheaper_layouts,
    list_places,
    moved_from_baseline,
    word_for,
)

# GitHub takes 65,536 characters in a comment, and 1 MiB in a step summary.
_MATRIX_BYTES = 16_000
_FIGURE_BYTES = 12_000
_FAILURE_BYTES = 22_000
_NOTE_BYTES = 2_500
_KERNEL_BYTES = 800
_CAUSE_CHARACTERS = 2_500
_FIX_CHARACTERS = 6_000
_LEFT_OUT = Block("prose", "Some of this failure is left out; the HTML report has all.")
_HAS_MEANING = re.compile(r"[@#$]|:\S|www\.|GH-", re.IGNORECASE)


def render(run: Report) -> str:
    parts = [f"## Delegation: {run.verdict}", "\n".join(f"- {line}" for line in run.summary)]
    if run.rows:
        legend = (f"`{word_for(mark)}`: {text}" for mark, text in run.legend.items())
        parts += [_matrix(run), "; ".join(legend)]
    failures = [f"{_folded(failure)}\n" for failure in run.failures]
    warnings = [_note(code(warning), entries) for warning, entries in run.warnings.items()]
    kernels = [_note(code(line), entries) for line, entries in run.kernels_to_bring.items()]
    state = [_note(code(line), entries) for line, entries in run.inferred_state.items()]
    moved = [_note(line, entries) for line, entries in moved_from_baseline(run).items()]
    unused = [
        f"- {code(test)}: no case in this run needed {', '.join(map(code, ops))}"
        for test, ops in run.unused_allow.items()
    ]
    cheaper = [f"- {code(place)}: {hint}" for place, hint in cheaper_layouts(run).items()]
    gone = [f"- {code(place)}" for place in describe_keys(run.unused_entries)]
    sections = {
        "Failures": _fitted(failures, _FAILURE_BYTES),
        "Figures": _figures(FigureTable(run)),
        "Changes that pass": _fitted(moved, _NOTE_BYTES),
        "Cheaper layouts": _fitted(cheaper, _NOTE_BYTES),
        "Warnings": _fitted(warnings, _NOTE_BYTES),
        "Kernels that the firmware must bring": _fitted(kernels, _KERNEL_BYTES),
        "State that the data shows": _fitted(state, _KERNEL_BYTES),
        "Unused `allow` entries": _fitted(unused, _NOTE_BYTES),
        "Baseline entries whose tests are gone": _fitted(gone, _NOTE_BYTES),
    }
    parts += [f"### {heading}\n\n{text}" for heading, text in sections.items() if text]
    return "\n\n".join(parts) + "\n"


def _note(text: str, entries: list[Entry]) -> str:
    return f"- {text} in {', '.join(map(code, list_places(entries, 3)))}"


def _matrix(run: Report) -> str:
    headings = ["Test", "Model", "Target", *(layout or "no layout" for layout in run.layouts)]
    lines = [(row.failed, _row(row, run)) for row in run.rows]
    return f"{table_head(headings)}\n{_fitted_rows(lines, _MATRIX_BYTES)}"


def _figures(table: FigureTable) -> str:
    if not table.rows:
        return ""
    head = table_head(
        ["Test", "Target", "Layout"], [FIGURES[name].heading for name in table.columns]
    )
    lines = [(each.stands_out, _figure_row(each, table.columns)) for each in table.rows]
    note = table.note
    if any(each.has_baseline for each in table.rows):
        note += " In brackets: against the baseline, bold beyond `max_regression`."
    return f"{head}\n{_fitted_rows(lines, _FIGURE_BYTES)}\n\n{note}"


def _figure_row(each: FigureRow, columns: list[str]) -> str:
    names = [code_cell(each.row.name), code_cell(each.row.target), each.layouts]
    return table_line([*names, *(_figure(each.cells[name]) for name in columns)])


def _figure(cell: Cell) -> str:
    change = f"**{cell.change}**" if cell.is_worse or cell.is_better else cell.change
    value = f"**{cell.value}, misses `{cell.missed}`**" if cell.missed else cell.value
    return f"{value} ({change})" if change else value


def _row(row: Row, run: Report) -> str:
    names = [code_cell(text) for text in (row.name, row.models, row.target)]
    return table_line([*names, *(_cell(row.cells.get(layout)) for layout in run.layouts)])


def _cell(entry: Entry | None) -> str:
    if entry is None:
        return ""
    mark = f"**{entry.word}**" if entry.outcome == "failed" else entry.word
    return rf"{mark}\*" if entry.reused else mark


def _folded(failure: Failure) -> str:
    places = [Block("quote", "\n".join(f"in {each}" for each in list_places(failure.entries, 5)))]
    paragraphs = _shortened([places, *blocks_of(failure.entries[0])])
    body = "\n\n".join(text for blocks in paragraphs for text in _paragraph(blocks))
    title = _as_prose(failure.title)
    return f"<details>\n<summary>{title}{failure.others}</summary>\n\n{body}\n\n</details>"


def _shortened(paragraphs: list[list[Block]]) -> list[list[Block]]:
    """A fix is there whole or not at all, and no cause is so long as to leave no room for one."""
    kept, for_causes, for_fixes = [], _CAUSE_CHARACTERS, _FIX_CHARACTERS
    for blocks in paragraphs:
        size = sum(len(block.text) for block in blocks)
        if all(block.kind != "code" for block in blocks):
            kept.append(list(_cut(blocks, for_causes)))
            for_causes -= size
        elif size <= for_fixes:
            kept.append(blocks)
            for_fixes -= size
    return kept if kept == paragraphs else [*kept, [_LEFT_OUT]]


def _cut(blocks: list[Block], room: int) -> Iterator[Block]:
    for block in blocks:
        if room > 0:
            yield replace(block, text=block.text[:room])
        room -= len(block.text)


def _paragraph(blocks: list[Block]) -> Iterator[str]:
    for is_prose, alike in groupby(blocks, lambda block: block.kind == "prose"):
        if is_prose:
            lines = ("&emsp;" * block.depth + _as_prose(block.text) for block in alike)
            yield f"<p>{'<br>'.join(lines)}</p>"
            continue
        for block in alike:
            fence = backticks(block.text, at_least=3)
            yield f"{fence}{block.language}\n{block.text}\n{fence}"


def _as_prose(text: str) -> str:
    """HTML, in which no Markdown counts. GitHub would still make a mention or a link of a word."""
    return " ".join(
        f"<code>{html.escape(word)}</code>" if _HAS_MEANING.search(word) else html.escape(word)
        for word in text.split()
    )


def _fitted_rows(lines: list[tuple[bool, str]], room: int) -> str:
    """Each line comes with whether it matters. If not all fit, those that do not go first."""
    if sum(_size(line) for _, line in lines) > room:
        lines = sorted(lines, key=lambda pair: not pair[0])
    return _fitted([line for _, line in lines], room)


def _fitted(items: list[str], room: int) -> str:
    for count, item in enumerate(items):
        room -= _size(item)
        if room < 0:
            note = f"\n{len(items) - count} more are left out; the HTML and JSON reports have all."
            return "\n".join([*items[:count], note])
    return "\n".join(items)


def _size(line: str) -> int:
    return len(line.encode(errors="backslashreplace")) + 1
