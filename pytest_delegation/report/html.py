"""The HTML report: one file, with no scripts and nothing to fetch."""

from ..baseline.keys import describe_keys
from ..figures import FIGURES
from .failure import signature
from .figures import NOTE, FigureTable, case_figures
from .run import Run, cheaper_layouts, list_places, moved_from_baseline
from .templating import template


def render(run: Run) -> str:
    numbers = {(entry.nodeid, entry.index): n for n, entry in enumerate(run.entries)}
    return template("report/templates/report.html.jinja").render(
        run=run,
        number_of=lambda entry: numbers[entry.nodeid, entry.index],
        table=FigureTable(run),
        table_note=NOTE,
        figures=FIGURES,
        moved=moved_from_baseline(run),
        cheaper=cheaper_layouts(run),
        gone=describe_keys(run.unused_entries),
        case_figures=case_figures,
        signature=signature,
        list_places=list_places,
    )
