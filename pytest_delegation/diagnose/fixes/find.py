"""All that is tried for one failure."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...records.faults import is_broken, uses_the_device
from ...records.result import Fix, Result
from ...report.fixes import what_remains
from ..subject import Subject
from ..trials import Trials
from .paste import Pastes
from .search import Search
from .settings import is_left_float, settings_for

MOST_TRIALS = 12
# No trial begins later than this after the first.
SECONDS = 180


@dataclass(frozen=True)
class Tried:
    fixes: tuple[Fix, ...]
    cut_short: bool


def with_fixes(failure: Result, subject: Subject) -> Result:
    tried = subject.remembered(Tried, lambda: _try(subject))
    return replace(failure, fixes=tried.fixes, fixes_cut_short=tried.cut_short)


def _try(subject: Subject) -> Tried:
    trials = Trials(subject.policy, subject.resources, most=MOST_TRIALS, seconds=SECONDS)
    settings = list(_settings(subject, trials))
    can_rewrite = is_broken(subject.failure) and not _needs_quantizing(subject)
    rewrites = list(_rewrites(subject, trials)) if can_rewrite else []
    return Tried((*rewrites, *settings), trials.cut_short)


def _needs_quantizing(subject: Subject) -> bool:
    """No rewrite brings a float model onto a device that has taken none of it."""
    failure = subject.failure
    return is_left_float(subject) and failure.delegates is not None and not uses_the_device(failure)


def _settings(subject: Subject, trials: Trials) -> Iterator[Fix]:
    for setting in settings_for(subject):
        if result := trials.check(setting.model, setting.case):
            is_a_start = _needs_quantizing(subject) and uses_the_device(result)
            yield Fix(
                kind="setting",
                summary=setting.summary,
                code=setting.code,
                definitions=setting.definitions,
                helps=result.status == "delegated" or is_a_start,
                **_outcome(result),
            )


def _rewrites(subject: Subject, trials: Trials) -> Iterator[Fix]:
    search = Search(subject, trials)
    search.run()
    pastes = Pastes(subject.resources.root)
    for paste in pastes.of(search.kept):
        yield Fix(kind="rewrite", **vars(paste), helps=True, **_outcome(search.result))
    mended = {op for edit in search.kept for op in edit.ops}
    for edit, result in search.refused.items():
        if result and mended.isdisjoint(edit.ops) and search.result.status != "delegated":
            (paste,) = pastes.of([edit])
            fix = Fix(kind="rewrite", **vars(paste), helps=False, **_outcome(result))
            # Its faults are inside the new code, which has no place in the user's.
            yield replace(fix, remaining=())


def _outcome(result: Result) -> dict[str, Any]:
    return {
        "status": result.status,
        "layout": result.layout,
        "remaining": what_remains(result),
        "cycles": result.estimates and result.estimates.cycles,
        "ram_bytes": result.memory and result.memory.ram_bytes,
    }
