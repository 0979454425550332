"""The HTML report: one file, with no scripts and nothing to fetch."""

from ..baseline.keys import describe_keys
from ..figures import FIGURES
from .blocks import blocks_of
from .failure import signature
from .figures import FigureTable, case_figures
from .graph import boxes_of
from .run import HOW_TO_PRUNE, Run, cheaper_layouts, list_places, moved_from_baseline, word_for
from .templating import template


def render(run: Run) -> str:
    numbers = {(entry.nodeid, entry.index): n for n, entry in enumerate(run.entries)}
    return template("report/templates/report.html.jinja").render(
        run=run,
        number_of=lambda entry: numbers[entry.nodeid, entry.index],
        table=FigureTable(run),
        figures=FIGURES,
        moved=moved_from_baseline(run),
        cheaper=cheaper_layouts(run),
        gone=describe_keys(run.unused_entries),
        how_to_prune=HOW_TO_PRUNE,
        word_for=word_for,
        blocks_of=blocks_of,
        boxes_of=boxes_of,
        case_figures=case_figures,
        signature=signature,
        list_places=list_places,
    )
