"""The Markdown report, small enough for a pull-request comment."""

import html
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from ..core.figures import FIGURES
from ..core.wording import backticks, code, code_cell, table_head, table_line
from .blocks import Block, blocks_of
from .figures import Cell, FigureRow, FigureTable
from .notes import Section, sections_of
from .run import Entry, Failure, Report, Row, first_places, word_for

# GitHub takes 65,536 characters in a comment, and 1 MiB in a step summary.
_MATRIX_BYTES = 16_000
_FIGURE_BYTES = 12_000
_FAILURE_BYTES = 22_000
# For all sections of notes together.
_NOTE_BYTES = 13_000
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
    sections = {
        "Failures": _fitted(failures, _FAILURE_BYTES),
        "Figures": _figures(FigureTable(run)),
    }
    notes = sections_of(run)
    sections |= {each.heading: _fitted(_notes(each), _NOTE_BYTES // len(notes)) for each in notes}
    parts += [f"### {heading}\n\n{text}" for heading, text in sections.items() if text]
    return "\n\n".join(parts) + "\n"


def _notes(section: Section) -> list[str]:
    return [
        f"- {code(text) if section.is_warning else text} in "
        + ", ".join(map(code, first_places(places, section.most_places)))
        for text, places in section.notes.items()
    ]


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
    # The name of an output can hold that of a method or a buffer.
    value = f"{cell.value} ({code_cell(cell.of)})" if cell.of else cell.value
    if cell.missed:
        value = f"**{value}, misses `{cell.missed}`**"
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
    places = [Block("quote", "\n".join(f"in {each}" for each in failure.places))]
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
            yield replace(block, text=block.text[:room] + " [...]" * (len(block.text) > room))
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
