"""The JSON report. docs/reference/formats.md describes its schema."""

import json
from dataclasses import asdict
from typing import Any

from .run import Entry, Report


def render(run: Report) -> str:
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
        "cases": [_case(entry) for entry in run.entries],
    }
    return json.dumps(report, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def _case(entry: Entry) -> dict[str, Any]:
    fields = asdict(entry)
    del fields["root"], fields["was_raised"]
    derived = {
        "not_checked": entry.not_checked,
        "faults": [*map(asdict, entry.faults)],
        "diagnosis": entry.diagnosis,
    }
    return {"nodeid": entry.nodeid, "name": entry.key.test, **fields, **derived}
