"""All figures of one case, beside their budgets and the baseline."""

from dataclasses import dataclass

from ..records.figures import UNITS, figures_of
from ..records.policy import BUDGET_FIGURES
from ..records.result import Budget, Result
from .figures import LABELS, Cell, cell_of, shown


@dataclass(frozen=True)
class Line:
    label: str
    cell: Cell
    budget: Budget | None


def case_figures(result: Result) -> list[Line]:
    budgets = {BUDGET_FIGURES[budget.name]: budget for budget in result.budgets}
    measured = figures_of(result).measured
    lines = []
    for name, label in LABELS.items():
        budget = budgets.get(name)
        # No board has every kind of memory.
        if name in measured and (measured[name] or UNITS[name] != "bytes" or budget):
            lines.append(Line(label, cell_of(name, measured, result), budget))
        elif budget:
            lines.append(Line(label, Cell(shown(name, budget.figure)), budget))
    return lines
