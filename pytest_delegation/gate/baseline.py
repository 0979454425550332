"""Hold a result against its entry in the baseline."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..records.figures import Recorded, figures_of
from ..records.policy import Policy
from ..records.result import AgainstBaseline, Result, StageError
from .changes import changed_versions, changes_between, grown_layers, uncompared, worse_and_better

_UNCOMPARED = (
    "Not compared, because only one of this run and the baseline has it: {}. "
    "If that is intended, run with --delegation-update-baseline."
)


@dataclass(frozen=True, kw_only=True)
class Reference:
    entry: Recorded | None
    # Those that are installed now.
    versions: Mapping[str, str]
    command: str
    # This run's figures will replace the entry, so they need not match it.
    updating: bool


def hold_against(result: Result, reference: Reference, policy: Policy) -> Result:
    if result.status == "error":
        return result
    against = AgainstBaseline(
        has_entry=reference.entry is not None,
        max_regression=policy.max_regression,
        command=reference.command,
    )
    is_gated = result.status == "delegated" and not reference.updating
    if reference.entry is None:
        result = replace(result, baseline=against)
        return _unrecorded(result, reference.command) if is_gated else result
    before, after = reference.entry.figures, figures_of(result)
    changes = changes_between(before, after)
    # Whoever accepts any SQNR has said that it means nothing for this model.
    ignored = {"sqnr_db"} if policy.accuracy_limits.get("min_sqnr") == -math.inf else set()
    judged = [change for change in changes if change.figure not in ignored]
    worse, better = worse_and_better(judged, policy.max_regression, before, after)
    against = replace(
        against,
        worse=worse,
        better=better,
        uncompared=uncompared(before, after),
        grown_layers=grown_layers(before, after, worse),
        changed_versions=changed_versions(reference.entry.versions, reference.versions),
    )
    result = replace(result, changes=changes, baseline=against)
    if not is_gated:
        return result
    if one_sided := [name for name in against.uncompared if name not in ignored]:
        warning = _UNCOMPARED.format(", ".join(one_sided))
        result = replace(result, warnings=(*result.warnings, warning))
    return replace(result, status="regressed") if worse else result


def _unrecorded(result: Result, command: str) -> Result:
    # Inconclusive, or an `xfail` would hide that its model has been mended.
    message = f"It passes every other check. Record it, and commit the file:\n    {command}"
    error = StageError(stage="setup", message=message, inconclusive=True)
    return replace(result, status="error", error=error)
