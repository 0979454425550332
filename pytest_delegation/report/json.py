"""The JSON report. docs/reports.md describes its schema."""

import json
from dataclasses import asdict

from .run import Run


def render(run: Run) -> str:
    report = {
        "schema": 1,
        "complete": run.complete,
        "narrowed_to": run.narrowed_to,
        "verdict": run.verdict,
        "versions": run.versions,
        "summary": {"statuses": run.statuses, "outcomes": run.outcomes, "text": run.summary},
        "unused_allow": [
            {"test": test, "op": op} for test, ops in run.unused_allow.items() for op in ops
        ],
        "unused_baseline": [key._asdict() for key in run.unused_entries],
        "cases": [
            {"nodeid": entry.nodeid, **asdict(entry), "diagnosis": entry.diagnosis}
            for entry in run.entries
        ],
    }
    return json.dumps(report, indent=1, ensure_ascii=False, allow_nan=False) + "\n"
