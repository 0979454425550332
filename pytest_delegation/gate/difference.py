"""Compare two stored runs, by the rule that holds a run against its baseline."""

from collections import Counter

from ..records.difference import CaseDifference, Difference, Outcome, StoredRun
from ..records.figures import UNITS, Figures
from .changes import changed_versions, changes_between, grown_layers, uncompared, worse_and_better


def difference(old: StoredRun, new: StoredRun, max_regression: float) -> Difference:
    cases = {}
    pairs = []
    for key in sorted({*old.entries, *new.entries}, key=lambda key: key.order):
        before, after, reason = old.entries.get(key), new.entries.get(key), new.reasons.get(key)
        if before and after:
            pairs.append((before, after))
            cases[key] = _of_case(before.figures, after.figures, reason, max_regression)
        elif after:
            status = after.figures.status
            cases[key] = CaseDifference(outcome="added", status_after=status, reason=reason)
        elif before:
            cases[key] = CaseDifference(outcome="removed", status_before=before.figures.status)
    versions = (c for a, b in pairs for c in changed_versions(a.versions, b.versions))
    one_sided = {
        name
        for a, b in pairs
        if a.figures.status == b.figures.status == "delegated"
        for name in uncompared(a.figures, b.figures)
    }
    return Difference(
        cases=cases,
        max_regression=max_regression,
        changed_versions=tuple(dict.fromkeys(versions)),
        uncompared=tuple(name for name in UNITS if name in one_sided),
        complete=new.complete,
        narrowed_to=new.narrowed_to,
    )


def _of_case(
    before: Figures, after: Figures, reason: str | None, max_regression: float
) -> CaseDifference:
    changes = judged = changes_between(before, after)
    if "fallback" in (before.status, after.status):
        # The more that falls back, the less the NPU's figures say.
        judged = tuple(change for change in changes if UNITS[change.figure] == "count")
    worse, better = worse_and_better(judged, max_regression, before, after)
    old_ops, new_ops = Counter(before.cpu_ops), Counter(after.cpu_ops)
    if before.delegates is None or after.delegates is None:
        old_ops = new_ops
    outcome: Outcome = "changed" if changes or old_ops != new_ops else "same"
    if before.status != after.status:
        outcome = "different"
        if "delegated" in (before.status, after.status):
            outcome = "better" if after.status == "delegated" else "worse"
    elif worse or better:
        outcome = "worse" if worse else "better"
    return CaseDifference(
        outcome=outcome,
        status_before=before.status,
        status_after=after.status,
        reason=reason,
        changes=changes,
        worse=worse,
        better=better,
        more_on_cpu=tuple(new_ops - old_ops),
        fewer_on_cpu=tuple(old_ops - new_ops),
        grown_layers=grown_layers(before, after, worse),
    )
