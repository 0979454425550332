"""Pieces of text that failures and reports share."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby


def ranges(numbers: Sequence[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(parts if len(parts) <= 10 else [*parts[:10], f"... ({len(numbers)} in all)"])


def counted(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun if count == 1 else noun + 's'}"


def module_name(path: str) -> str:
    """A module's path as code reaches it: `features[3].conv` for "features.3.conv"."""
    indexed = re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", f".{path}")
    return f"model{indexed}" if indexed.startswith("[") else indexed[1:]


def of_method(text: str, method: str | None) -> str:
    """`input 0 of decode`. A model that is checked without `methods` has no method to name."""
    return f"{text} of {method}" if method else text


def in_method(method: str | None, sentence: str) -> str:
    return f"In the method {method}: {sentence}" if method else sentence


def tallied(counts: Mapping[str, int]) -> str:
    """`3 passed, 1 failed`, without what there is none of."""
    return ", ".join(f"{count} {name}" for name, count in counts.items() if count)


class Verbatim(str):
    """A line that is never wrapped, so that it can be pasted or searched for: code, a test id."""


@dataclass(frozen=True)
class Snippet:
    """Code to paste. It stands among the lines of a paragraph, and each report sets it apart."""

    code: str
    # The user's lines that it takes the place of.
    replaces: str | None = None
    # How many levels it is moved in.
    depth: int = 1
    language: str = "python"


@dataclass(frozen=True)
class Table:
    """Rows of figures. A report with markup keeps the columns, and a terminal aligns them."""

    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    # The columns that hold words. They are aligned to the left, and numbers to the right.
    words: Container[int] = ()
    # The row that the text around the table speaks of.
    marked: int | None = None

    @property
    def columns(self) -> list[int]:
        """A column without any value is left out."""
        return [n for n in range(len(self.head)) if any(row[n] for row in self.rows)]

    def lines(self, *, has_margin: bool = True) -> list[str]:
        """The margin has room for the mark."""
        rows = [self.head, *self.rows]
        widths = {n: max(len(row[n]) for row in rows) for n in self.columns}
        lines: list[str] = []
        for position, row in enumerate(rows, start=-1):
            cells = (
                row[n].ljust(width) if n in self.words else row[n].rjust(width)
                for n, width in widths.items()
            )
            margin = "> " if position == self.marked else "  " * has_margin
            lines.append(Verbatim((margin + "  ".join(cells)).rstrip()))
        return lines


# Each string is a line of prose, unless it is `Verbatim`.
Paragraph = Sequence[str | Snippet | Table]


def verbatim(line: str | None) -> Verbatim | None:
    return Verbatim(line) if line else None


def with_margin(line: str, margin: str) -> str:
    """A `Verbatim` line stays one, and an empty line stays empty."""
    return type(line)(margin + line) if line.strip() else ""


def indented(lines: Iterable[str | None]) -> list[str]:
    """The lines that are there, moved in by one level."""
    return [with_margin(line, "    ") for line in lines if line]


def at_most(lines: Sequence[str], most: int) -> list[str]:
    hidden = len(lines) - most
    return [*lines[:most], f"and {hidden} more"] if hidden > 0 else list(lines)


# Pieces of Markdown in which users' text stays text.


def code(text: str) -> str:
    text = " ".join(text.splitlines())
    fence = backticks(text, at_least=1)
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}" if text else ""


def code_cell(text: str) -> str:
    return code(text).replace("|", r"\|")


def backticks(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table_head(texts: Sequence[str], numbers: Sequence[str] = ()) -> str:
    rules = ["---"] * len(texts) + ["---:"] * len(numbers)
    return f"{table_line([*texts, *numbers])}\n{table_line(rules)}"


def how_to_keep_values(buffers: Sequence[str]) -> str:
    # The pass looks for its patterns in the graph's names, which have no dots or capitals.
    patterns = [name.rpartition(".")[2].lower() for name in buffers]
    return (
        f"export with transform_passes=[InitializedMutableBufferPass({patterns})], "
        "from executorch.exir.passes.init_mutable_pass"
    )
