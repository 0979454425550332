"""The HTML report: one file, with no scripts and nothing to fetch."""

from ..records.case_key import describe_keys
from .case_figures import case_figures
from .cheaper_layouts import cheaper_layouts
from .failure import signature
from .figure_table import NOTE, FigureTable
from .figures import LABELS
from .moved import moved_from_baseline
from .run import Run, list_places
from .templating import template


def render(run: Run) -> str:
    numbers = {(entry.nodeid, entry.index): n for n, entry in enumerate(run.entries)}
    return template("report/templates/report.html.jinja").render(
        run=run,
        number_of=lambda entry: numbers[entry.nodeid, entry.index],
        table=FigureTable(run),
        table_note=NOTE,
        labels=LABELS,
        moved=moved_from_baseline(run),
        cheaper=cheaper_layouts(run),
        gone=describe_keys(run.unused_entries),
        case_figures=case_figures,
        signature=signature,
        list_places=list_places,
    )
