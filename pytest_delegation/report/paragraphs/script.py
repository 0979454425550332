"""The paragraph on the export script that mending wrote."""

from ...core.faults import Status
from ...core.result import Result
from ...core.wording import Verbatim, indented
from .diagnosis import what_remains


def export_script(result: Result) -> list[str]:
    if (script := result.script) is None:
        return []
    if script.path is None:
        return str(script.problem).splitlines()
    verdict = "passes" if script.status == Status.DELEGATED else "does not pass yet"
    lines = [f"The model {verdict} with this export script, checked in a fresh process:"]
    lines += indented([Verbatim(script.path)])
    for number, change in enumerate(script.changes, start=1):
        lines.append(f"Change {number}: {change.summary}")
        lines += indented(
            [change.mends and f"For: {change.mends}", change.costs and f"With it: {change.costs}"]
        )
    if script.interface:
        lines += ["Its inputs or outputs are not the model's own:", *indented(script.interface)]
    return [*lines, *what_remains(script.remaining)]
