"""The HTML report: one file, with no scripts and nothing to fetch."""

from .failure import signature
from .run import Run, list_places
from .templating import template


def render(run: Run) -> str:
    anchors = {(entry.nodeid, entry.index): n for n, entry in enumerate(run.entries)}
    return template("report/templates/report.html.jinja").render(
        run=run,
        anchor=lambda entry: f"case-{anchors[entry.nodeid, entry.index]}",
        signature=signature,
        list_places=list_places,
    )
