"""Record a run in the baseline. Under xdist, only the controller does."""

from collections import Counter
from collections.abc import Sequence

from ...gate.changes import releases
from ...records.errors import DelegationSetupError
from ...records.figures import Recorded, figures_of
from ...report.run import Entry
from ...report.wording import tallied
from ...stored.baseline import locked, read_baseline, write_baseline
from .comparison import Baseline


def update_baseline(baseline: Baseline, entries: Sequence[Entry]) -> str:
    """Returns a line that says what it did."""
    try:
        with locked(baseline.path):
            counts = _merge(baseline, entries)
    except OSError as error:
        raise DelegationSetupError(
            f"The baseline {baseline.shown_path} could not be written: {error.strerror}."
        ) from None
    return f"Baseline update: {tallied(counts) or 'nothing to record'}"


def _merge(baseline: Baseline, entries: Sequence[Entry]) -> Counter[str]:
    # Read again, because another run may have recorded other tests in the meantime.
    before = read_baseline(baseline.path) if baseline.path.exists() else {}
    after, versions = dict(before), releases(baseline.versions)
    counts = Counter(dict.fromkeys(("added", "changed", "unchanged"), 0))
    for entry in entries:
        if entry.check_failed or entry.outcome == "failed":
            counts["failed and not recorded"] += 1
        elif entry.baseline:
            key = entry.key
            new = after[key] = Recorded(figures_of(entry), versions)
            if key not in before:
                counts["added"] += 1
            else:
                counts["unchanged" if before[key].figures == new.figures else "changed"] += 1
    if after != before:
        write_baseline(baseline.path, after)
    return counts
