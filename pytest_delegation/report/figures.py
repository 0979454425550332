"""The tables of figures that the reports show: by test, by case and by target."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..core.faults import Status
from ..core.figures import (
    BUDGET_FIGURES,
    FIGURES,
    LIMIT_FIGURES,
    MILLISECONDS_NOTE,
    NOT_IN_A_BASELINE,
    all_figures,
    delta,
    missed_limits,
    shown,
)
from ..core.findings import Accuracy, Budget
from ..core.result import Result
from ..core.wording import Table, counted, of_method
from .run import Entry, Report, Row


@dataclass(frozen=True)
class Cell:
    value: str = ""
    # The change against the baseline.
    change: str = ""
    is_worse: bool = False
    is_better: bool = False
    # The name of the budget or the limit that it misses.
    missed: str = ""
    # The limit that it meets, as in `max_ram 65,536`.
    limit: str = ""
    # What the figure leaves out.
    note: str = ""
    # What the figure was measured on, if its label does not say: `output 1`, `100 samples`.
    of: str = ""
    # False if `value` says why there is no figure.
    is_measured: bool = True

    @property
    def text(self) -> str:
        return f"{self.value} ({self.of})" if self.of else self.value


# On fewer samples than this, an agreement says next to nothing.
_LEAST_SAMPLES = 10


def cell_of(
    figure: str, measured: Mapping[str, float], result: Result, method: str | None = None
) -> Cell:
    if figure not in measured:
        return Cell()
    left_out = sum(not method or op.method == method for op in result.cpu_ops)
    is_partial = left_out and figure in ("cycles", "milliseconds")
    cell = Cell(
        shown(figure, measured[figure]),
        missed="" if method else missed_limits(result).get(figure, ""),
        note=f"without {counted(left_out, 'CPU op')}" if is_partial else "",
        limit="" if method else _met_limits(figure, result),
    )
    if figure in LIMIT_FIGURES.values() and result.accuracy:
        cell = _as_accuracy(cell, figure, result.accuracy, result)
        if not (cell.value and cell.is_measured):
            return cell
    figure, against = of_method(figure, method), result.baseline
    if (
        against is None
        or not against.has_entry
        or figure in (*against.uncompared, *NOT_IN_A_BASELINE)
    ):
        return cell
    change = next((delta(each) for each in result.changes if each.key == figure), "same")
    is_worse, is_better = figure in against.worse, figure in against.better
    return replace(cell, change=change, is_worse=is_worse, is_better=is_better)


def _met_limits(figure: str, result: Result) -> str:
    limits = {budget.name: budget.limit for budget in result.budgets} | result.accuracy_limits
    figures, missed = BUDGET_FIGURES | LIMIT_FIGURES, missed_limits(result).values()
    return ", ".join(
        f"{name} {shown(figure, limit)}"
        for name, limit in limits.items()
        if figures[name] == figure and name not in missed
    )


def _as_accuracy(cell: Cell, figure: str, accuracy: Accuracy, result: Result) -> Cell:
    """A figure of accuracy stands only where a reader can rely on it."""
    if figure == "agreement" and not _agreement_means_something(accuracy, result):
        return Cell()
    if result.mismatch:
        # It is the quantized model's figure, and the program does not compute that model.
        return Cell("mismatch", is_measured=False)
    if figure == "agreement":
        return replace(cell, of=counted(accuracy.samples, "sample"))
    if figure == "sqnr_db" and "min_sqnr" not in result.accuracy_limits:
        return Cell("not checked", note=f"{cell.value}, and min_sqnr is off", is_measured=False)
    if figure == "sqnr_db" and accuracy.judged_output:
        is_one_of_several = len(accuracy.outputs) > 1 or accuracy.method
        output = of_method(accuracy.judged_output.name, accuracy.method)
        return replace(cell, of=output if is_one_of_several else "")
    return cell


def _agreement_means_something(accuracy: Accuracy, result: Result) -> bool:
    is_judged = "min_agreement" in result.accuracy_limits
    is_worse = result.baseline is not None and "agreement" in result.baseline.worse
    return is_judged or is_worse or (accuracy.has_classes and accuracy.samples >= _LEAST_SAMPLES)


# What each test's model costs on each target.

BY_TEST = [key for key, figure in FIGURES.items() if figure.by_test]


@dataclass(frozen=True)
class FigureRow:
    row: Row
    # Layouts with the same cells.
    entries: list[Entry]
    cells: dict[str, Cell]

    @property
    def layouts(self) -> str:
        """The first layout, and how many more have the same figures."""
        first, others = self.entries[0].layout or "", len(self.entries) - 1
        return f"{first} +{others}" if others else first

    @property
    def has_baseline(self) -> bool:
        return any(cell.change for cell in self.cells.values())

    @property
    def missed(self) -> list[str]:
        return [cell.missed for cell in self.cells.values() if cell.missed]

    @property
    def stands_out(self) -> bool:
        return any(cell.is_worse or cell.is_better or cell.missed for cell in self.cells.values())


class FigureTable:
    def __init__(self, run: Report) -> None:
        missed = {name for entry in run.entries for name in missed_limits(entry)}
        names = [name for name in FIGURES if name in BY_TEST or name in missed]
        # For each test and target its first layout, and others that moved or miss a limit.
        self.rows: list[FigureRow] = []
        self._left_out = 0
        for row in run.rows:
            for position, each in enumerate(_figure_rows(row, names)):
                if position == 0 or each.stands_out:
                    self.rows.append(each)
                else:
                    self._left_out += len(each.entries)
        self.columns = [name for name in names if any(row.cells[name].value for row in self.rows)]

    @property
    def note(self) -> str:
        note = (
            "Sizes are in bytes. Cycles are estimated, and leave out CPU ops. "
            "+N: that many more layouts have the same figures."
        )
        if self._left_out:
            note += (
                f" Left out: {counted(self._left_out, 'case')} in a further layout, with other "
                "figures that have not moved and miss no limit."
            )
        return note


def cells_of(result: Result, names: Iterable[str]) -> tuple[Cell, ...]:
    # A budget can be on a figure that the case has in no other place.
    limited = {BUDGET_FIGURES[budget.name]: budget.figure for budget in result.budgets}
    measured = limited | all_figures(result)
    return tuple(cell_of(name, measured, result) for name in names)


def _figure_rows(row: Row, names: Sequence[str]) -> list[FigureRow]:
    groups: dict[tuple[Cell, ...], list[Entry]] = {}
    for entry in row.entries:
        if entry.memory or entry.estimates:
            groups.setdefault(cells_of(entry, names), []).append(entry)
    return [
        FigureRow(row, entries, dict(zip(names, cells, strict=True)))
        for cells, entries in groups.items()
    ]


# All figures of one case, beside their budgets and the baseline.


@dataclass(frozen=True)
class Line:
    label: str
    cell: Cell
    budget: Budget | None
    # The budget's limit, and by how much it is exceeded, as text.
    limit: str = ""
    excess: str = ""


def case_figures(result: Result) -> list[Line]:
    budgets = {BUDGET_FIGURES[budget.name]: budget for budget in result.budgets}
    measured = all_figures(result)
    lines = []
    for name, figure in FIGURES.items():
        budget = budgets.get(name)
        # The budget of one method gets a line of its own.
        budget = None if budget and budget.method else budget
        # No board has every kind of memory.
        if name in measured and (measured[name] or figure.unit != "bytes" or budget):
            cell = cell_of(name, measured, result)
        elif budget:
            cell = Cell(shown(name, budget.figure))
        else:
            continue
        if not cell.value:
            continue
        label = figure.heading
        if name == "milliseconds" and result.estimates:
            label += f", at {result.estimates.clock_mhz:g} MHz. {MILLISECONDS_NOTE}"
        lines.append(_line(name, label, cell, budget))
        if name == "cycles":
            for method in (each for each in result.methods if each.cycles):
                cell = cell_of(name, {name: method.cycles or 0}, result, method.name)
                own = [
                    b for b in result.budgets if (b.name, b.method) == ("max_cycles", method.name)
                ]
                lines.append(
                    _line(name, of_method(label, method.name), cell, next(iter(own), None))
                )
        elif (budget := budgets.get(name)) and budget.method:
            cell = Cell(shown(name, budget.figure))
            lines.append(_line(name, of_method(figure.label, budget.method), cell, budget))
    return lines


def _line(figure: str, label: str, cell: Cell, budget: Budget | None) -> Line:
    amounts = (budget.limit, budget.excess) if budget else ()
    return Line(label, cell, budget, *(shown(figure, each) for each in amounts))


# The targets side by side: how each fared, and what the model costs on it.


def target_table(results: Sequence[Result], by_size: Sequence[str] = ()) -> list[str]:
    """A row per target and status, so that a failure's figures never mix with a pass's.

    `by_size` has the ids of the targets that can be ranked, from the smallest to the largest.
    """
    groups: dict[str, dict[str, list[Result]]] = {}
    for result in results:
        groups.setdefault(str(result.target), {}).setdefault(result.status, []).append(result)
    figures = [
        key for key, each in FIGURES.items() if each.by_target and any(_values(key, results))
    ]
    head, rows = ["Target", "Status", "Layouts", *(FIGURES[name].label for name in figures)], []
    for target, by_status in groups.items():
        total = sum(map(len, by_status.values()))
        for status, alike in by_status.items():
            layouts = f"{len(alike)} of {total}" if alike[0].layout else "-"
            rows.append([target, status, layouts, *(_span(name, alike) for name in figures)])
    table, notes = Table(head, rows, words=(0, 1)), ["Sizes are in bytes."] if figures else []
    if "cycles" in figures:
        notes[0] += " Cycles are the NPU's, estimated. Ranges span the layouts."
    if "milliseconds" in figures:
        notes.append(MILLISECONDS_NOTE)
    if len(by_size) > 1:
        passing = (target for target in by_size if list(groups[target]) == [Status.DELEGATED])
        smallest = next(passing, None)
        table = replace(
            table, marked=[row[0] for row in rows].index(smallest) if smallest else None
        )
        notes.append(f"> The smallest that passes: {smallest}" if smallest else "No NPU passes.")
    return [*table.lines(has_margin=len(by_size) > 1), *notes]


def _values(name: str, results: Iterable[Result]) -> list[float]:
    return [figures[name] for figures in map(all_figures, results) if name in figures]


def _span(name: str, results: Iterable[Result]) -> str:
    ordered = sorted(_values(name, results))
    return "-".join(dict.fromkeys(shown(name, end) for end in ordered[:1] + ordered[-1:])) or "-"
