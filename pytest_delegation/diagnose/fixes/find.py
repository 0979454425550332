"""All that is tried for one failure: other settings, and rewrites of the ops at fault."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...accuracy.wording import is_poor_anyway
from ...graphs.exported import is_quantized
from ...result import Fix, Result, Status
from ..failure import FailedCase, Trials, outcome_of
from ..rescue.search import Rescue, rescue
from ..wording import has_guards
from .paste import Pastes
from .search import Search
from .settings import is_left_float, settings_for
from .state import sharing_scales, taking_the_buffers, writing_back
from .uint8 import taking_bytes

MOST_TRIALS = 12
# No trial begins later than this after the first.
SECONDS = 180
MOST_CHEAPER = 6


@dataclass(frozen=True)
class Tried:
    fixes: tuple[Fix, ...]
    cut_short: bool


def with_fixes(failure: Result, failed: FailedCase) -> Result:
    tried = failed.remembered(Tried, lambda: _try(failed))
    rescued = failed.remembered(Rescue, lambda: rescue(failed)) if _can_rescue(failed) else Rescue()
    return replace(
        failure,
        fixes=(*rescued.fixes, *tried.fixes),
        fixes_cut_short=tried.cut_short or rescued.cut_short,
        quick_trials=rescued.quick_trials,
    )


def _can_rescue(failed: FailedCase) -> bool:
    """A model that came converted has no quantizer left to change."""
    is_quantizers = failed.result.status == Status.DEGRADED and not is_poor_anyway(failed.result)
    # A quick trial calibrates one method alone, and does not follow its buffers.
    is_in_order = failed.whole or failed.model.state or failed.result.state
    has_buffers = is_in_order and any(op.buffer for op in failed.result.cpu_ops)
    return is_quantizers and not is_quantized(failed.program) and not has_buffers


def _try(failed: FailedCase) -> Tried:
    trials = Trials(failed, most=MOST_TRIALS, seconds=SECONDS)
    if failed.result.unshared_buffers:
        return Tried(tuple(writing_back(failed, trials)), trials.cut_short)
    settings = [
        *sharing_scales(failed, trials),
        *taking_the_buffers(failed, trials),
        *taking_bytes(failed, trials),
        *_settings(failed, trials),
    ]
    has_other_cause = _needs_quantizing(failed) or has_guards(failed.result)
    can_rewrite = failed.result.is_broken and not has_other_cause
    rewrites = list(_rewrites(failed, trials)) if can_rewrite else []
    return Tried((*rewrites, *settings), trials.cut_short)


def _needs_quantizing(failed: FailedCase) -> bool:
    """No rewrite brings a float model onto a device that has taken none of it."""
    failure = failed.result
    return is_left_float(failed) and failure.delegates is not None and not failure.uses_the_device


def _settings(failed: FailedCase, trials: Trials) -> Iterator[Fix]:
    for setting in settings_for(failed):
        if result := trials.check(setting.model, setting.case):
            is_a_start = _needs_quantizing(failed) and result.uses_the_device
            yield Fix(
                kind="setting",
                summary=setting.summary,
                code=setting.code,
                goes=setting.goes,
                definitions=setting.definitions,
                helps=result.passed or is_a_start,
                **outcome_of(result, failed.result),
            )


def _rewrites(failed: FailedCase, trials: Trials) -> Iterator[Fix]:
    search = Search(failed, trials)
    search.run()
    # These have limits of their own, since a fix stands whether or not a cheaper one is found.
    search.make_cheaper(Trials(failed, most=MOST_CHEAPER, seconds=SECONDS))
    pastes = Pastes(failed.session.root)
    for paste in pastes.of(search.kept):
        yield Fix(
            kind="rewrite", **vars(paste), helps=True, **outcome_of(search.result, failed.result)
        )
    mended = {op for edit in search.kept for op in edit.ops}
    for edit, result in search.refused.items():
        if result and mended.isdisjoint(edit.ops) and not search.result.passed:
            (paste,) = pastes.of([edit])
            fix = Fix(
                kind="rewrite", **vars(paste), helps=False, **outcome_of(result, failed.result)
            )
            # Its faults are inside the new code, which has no place in the user's.
            yield replace(fix, remaining=())
