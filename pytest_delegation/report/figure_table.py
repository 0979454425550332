"""What each test's model costs on each target."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ..records.figures import ACCURACY_FIGURES, figures_of
from .figures import Cell, cell_of
from .run import Entry, Row, Run

_FIGURES = ("cycles", "ram_bytes", "pte_bytes", *ACCURACY_FIGURES)
NOTE = (
    "Sizes are in bytes. Cycles are estimated, and leave out CPU ops. "
    "+N: that many more layouts have the same figures."
)


@dataclass(frozen=True)
class FigureRow:
    row: Row
    # Layouts with the same cells.
    entries: list[Entry]
    cells: dict[str, Cell]

    @property
    def layouts(self) -> str:
        """The first, and how many are like it."""
        others = len(self.entries) - 1
        return f"{self.entries[0].layout or ''}{f' +{others}' * bool(others)}"

    @property
    def has_baseline(self) -> bool:
        return any(cell.change for cell in self.cells.values())

    @property
    def has_moved(self) -> bool:
        return any(cell.is_worse or cell.is_better for cell in self.cells.values())


class FigureTable:
    def __init__(self, run: Run) -> None:
        self._run = run

    @cached_property
    def rows(self) -> list[FigureRow]:
        """For each test and target its first layout, and others that got worse or better."""
        return [each for row in self._run.rows for each in _figure_rows(row)]

    @cached_property
    def columns(self) -> list[str]:
        return [name for name in _FIGURES if any(row.cells[name].value for row in self.rows)]


def _figure_rows(row: Row) -> Iterator[FigureRow]:
    groups: dict[tuple[Cell, ...], list[Entry]] = {}
    for entry in row.entries:
        if entry.memory or entry.estimates:
            measured = figures_of(entry).measured
            cells = tuple(cell_of(name, measured, entry) for name in _FIGURES)
            groups.setdefault(cells, []).append(entry)
    for position, (cells, entries) in enumerate(groups.items()):
        each = FigureRow(row, entries, dict(zip(_FIGURES, cells, strict=True)))
        if position == 0 or each.has_moved:
            yield each
