"""A failure as blocks of prose, code and tables, for the reports that are not plain text."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from ..core.wording import Paragraph, Snippet, Table, Verbatim
from .failure import paragraphs_of
from .run import Entry

_LEVEL = 4


@dataclass(frozen=True)
class Block:
    # A quote keeps its lines and columns. Code is for copying, and `replaced` is what it replaces.
    kind: Literal["prose", "quote", "code", "replaced"]
    text: str
    depth: int = 0
    language: str = "text"
    # What a quote shows, if that is a table.
    table: Table | None = None


def blocks_of(entry: Entry) -> list[list[Block]]:
    """By paragraph, all that stands below the entry's title."""
    if entry.is_diagnosed:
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
            elif isinstance(part, Table):
                yield Block("quote", "\n".join(part.lines()), table=part)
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
