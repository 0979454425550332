"""The HTML report: one file, with no scripts and nothing to fetch."""

import textwrap
from dataclasses import dataclass

from ..core.figures import FIGURES
from ..core.result import CHECKS, Result
from ..core.wording import module_name
from .blocks import blocks_of
from .failure import signature, worded_warnings
from .figures import FigureTable, case_figures
from .notes import sections_of
from .paragraphs.costs import cost_groups, cost_table
from .paragraphs.numerics import comparisons_of
from .run import Report, word_for
from .templating import template


def render(run: Report) -> str:
    numbers = {(entry.nodeid, entry.index): n for n, entry in enumerate(run.entries)}
    return template("report/templates/report.html.jinja").render(
        run=run,
        number_of=lambda entry: numbers[entry.nodeid, entry.index],
        table=FigureTable(run),
        figures=FIGURES,
        sections=sections_of(run),
        checks=CHECKS,
        word_for=word_for,
        blocks_of=blocks_of,
        boxes_of=boxes_of,
        case_figures=case_figures,
        signature=signature,
        worded_warnings=worded_warnings,
        cost_groups=cost_groups,
        cost_table=cost_table,
        comparisons_of=comparisons_of,
    )


# Where the boxes of the lowered graph stand in its picture. Each is as high as its text needs.


# The characters that fit a box, in the two sizes of type.
_LABEL_WIDTH, _DETAIL_WIDTH = 47, 56
_LINE, _PADDING, _GAP = 15, 10, 16


@dataclass(frozen=True)
class Box:
    kind: str
    label: list[str]
    detail: list[str]
    # The positions of the boxes that feed it.
    inputs: tuple[int, ...]
    top: int

    @property
    def bottom(self) -> int:
        return self.top + _PADDING + _LINE * (len(self.label) + max(len(self.detail), 1))

    def baseline(self, line: int) -> int:
        return self.top + 2 + _LINE * (line + 1)


def boxes_of(result: Result) -> list[Box]:
    boxes: list[Box] = []
    for node in result.graph:
        labels = {"delegate": f"{result.device} partition", "cpu": f"CPU: {node.label}"}
        detail = module_name(node.detail) if node.kind in ("cpu", "kernel") else node.detail
        boxes.append(
            Box(
                node.kind,
                textwrap.wrap(labels.get(node.kind, node.label), _LABEL_WIDTH),
                textwrap.wrap(detail, _DETAIL_WIDTH),
                node.inputs,
                top=boxes[-1].bottom + _GAP if boxes else 2,
            )
        )
    return boxes
