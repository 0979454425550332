"""The cases that pass, although their figures are not the baseline's."""

from .figures import LABELS, delta
from .run import Entry, Run


def moved_from_baseline(run: Run) -> dict[str, list[Entry]]:
    """By a line that says how. The worse come first, which only an update lets pass."""
    moved: dict[str, list[Entry]] = {}
    for direction in ("worse", "better"):
        for entry in run.entries:
            if entry.baseline and not entry.check_failed:
                names = getattr(entry.baseline, direction)
                steps = [
                    f"{LABELS[c.figure]} {delta(c)}" for c in entry.changes if c.figure in names
                ]
                if steps:
                    line = f"{direction.capitalize()} than the baseline: {', '.join(steps)}"
                    moved.setdefault(line, []).append(entry)
    return moved
