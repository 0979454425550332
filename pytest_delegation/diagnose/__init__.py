"""What is found out about a failure, by trials: its cause, its smallest part, and fixes."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..build.cache.fingerprint import digest
from ..build.case import Case
from ..build.user_function import MustWrite
from ..core import progress
from ..core.errors import InternalError
from ..core.faults import Status
from ..core.findings import CompilerFault, TransientError
from ..core.result import Fix, QuickTrial, Result, Shrunk
from ..core.warning_codes import WarningCode
from ..model.example import Inputs
from ..model.model import Model
from ..upstream.blame import bugs_as_internal_errors
from ..upstream.opened_files import content_of
from .accuracy import accuracy_fixes
from .board import with_first_wrong_layer
from .costs import cost_fixes
from .failure import FailedCase
from .interface import interface_fixes
from .search import Candidate, Progress, Search, TrialBudget
from .settings import another_device, last_resorts, setting_fixes
from .shrink import SHRINK_BUDGET, Part, smallest_part
from .source import rewrite_fixes
from .source.judging import cost, places_at_fault

MOST_TRIALS = 18
# In the order in which they are tried.
STRATEGIES: tuple[Callable[[FailedCase, Search], Iterable[Fix]], ...] = (
    setting_fixes,
    rewrite_fixes,
    interface_fixes,
    accuracy_fixes,
    cost_fixes,
    another_device,
)
# The fixes that change the least for the user are listed first.
_LISTED = (
    cost_fixes,
    accuracy_fixes,
    rewrite_fixes,
    interface_fixes,
    another_device,
    setting_fixes,
)


@dataclass(frozen=True)
class FoundFixes:
    fixes: tuple[Fix, ...] = ()
    quick_trials: tuple[QuickTrial, ...] = ()
    cut_short: bool = False
    lacks_a_verdict: bool = False


class Diagnosis(NamedTuple):
    result: Result
    # The smallest part, if the user asked for that.
    part: Part | None = None
    # Whether another run would find the same.
    is_final: bool = True


def diagnose(failed: FailedCase, announce: Callable[[], None]) -> Diagnosis:
    """`announce` is called before any trial. An unchanged case needs none, and no export."""
    store, rerun, options = failed.session.store, failed.rerun, failed.case.options
    if failed.result.is_wrong_on_board and (run := failed.result.firmware):
        announce()
        return Diagnosis(replace(failed.result, firmware=with_first_wrong_layer(run, failed)))
    if store is None or rerun is None:
        return _diagnosed(failed, announce)
    search = options.fixes, options.fix_seconds, options.shrink
    # Neither of these two changes what a search finds.
    failure = repr(replace(failed.result, reused=False, ignore_warnings=()))
    key = digest(rerun.key, failure, options.limits, search)
    if rerun.was_found and (stored := store.get(key, None, Result)):
        return Diagnosis(replace(stored, reused=True, ignore_warnings=options.ignore_warnings))
    diagnosis = _diagnosed(failed, announce)
    if diagnosis.is_final:
        # A fix quotes and edits whole files, of which the key has only the model's code.
        sources = (fix.source.rpartition(":")[0] for fix in diagnosis.result.fixes if fix.source)
        paths = {str(failed.session.root / source) for source in sources}
        store.put(key, None, diagnosis.result, {path: content_of(path) for path in paths})
    return diagnosis


def _diagnosed(failed: FailedCase, announce: Callable[[], None]) -> Diagnosis:
    options, part, found = failed.case.options, None, FoundFixes()
    if options.fixes or options.shrink:
        announce()
    # After a crash or a time-out, a second lowering that passes would prove nothing. What
    # quantization loses does not depend on layout or batch size.
    is_transient = isinstance(failed.result.error, TransientError)
    if not is_transient and failed.result.status != Status.DEGRADED:
        with progress.trial("trying other inputs"):
            failed = replace(failed, result=_with_causes(failed))
    result, ends_at = failed.result, time.monotonic() + options.fix_seconds
    if not (options.shrink or options.fixes or _lacks_its_place(result)):
        return Diagnosis(result)
    try:
        with bugs_as_internal_errors(), progress.trial("looking for a fix"):
            failed = replace(failed, method_name=_method_to_look_into(failed))
            if (budget := _shrinking_budget(failed)) and (part := smallest_part(failed, budget)):
                result = _with_part(result, part.described)
                failed = failed.with_result(result)
            if options.fixes and failed.exported:
                seconds = options.fix_seconds if options.shrink else ends_at - time.monotonic()
                found = find_fixes(failed, TrialBudget(MOST_TRIALS, seconds))
    except InternalError as error:
        # The verdict stands, and is worth more to the user than our traceback alone.
        text = f"Looking further into the failure crashed. {error}"
        result = result.with_warnings(WarningCode.SEARCH_STOPPED.saying(text))
        return Diagnosis(result, part if options.shrink else None, is_final=False)
    result = replace(
        result, fixes=found.fixes, quick_trials=found.quick_trials, fixes_cut_short=found.cut_short
    )
    is_final = not found.lacks_a_verdict and not (part and part.described.cut_short)
    return Diagnosis(result, part if options.shrink else None, is_final)


def _shrinking_budget(failed: FailedCase) -> TrialBudget | None:
    """Without being asked, shrinking only finds a place that nothing else shows."""
    options, error = failed.case.options, failed.result.error
    if not failed.can_check_a_part or not failed.exported:
        return None
    if options.shrink:
        return SHRINK_BUDGET
    is_blind = options.fixes and error and not (error.source or places_at_fault(failed.result))
    if _lacks_its_place(failed.result) or (is_blind and failed.is_large):
        return replace(SHRINK_BUDGET, seconds=options.fix_seconds)
    return None


def find_fixes(failed: FailedCase, budget: TrialBudget) -> FoundFixes:
    def find() -> FoundFixes:
        search, found = Search(failed.result, failed.trial, budget), {}
        for strategy in STRATEGIES:
            # A `lower` function that cannot be kept from the user's files cannot be tried.
            with suppress(MustWrite):
                found[strategy] = list(strategy(failed, search))
        fixes = tuple(fix for strategy in _LISTED for fix in found.get(strategy, ()))
        quick_trials = tuple(search.quick_trials)
        return FoundFixes(fixes, quick_trials, search.cut_short, search.inconclusive is not None)

    return failed.remembered(FoundFixes, find)


def next_change(
    failed: FailedCase, last: Candidate | None
) -> tuple[Progress | None, tuple[Fix, ...]]:
    """The best change of the first strategy that has one for a script, and all that was tried.

    `last` is the change that has led to this failure.
    """
    # A script is for one device. The rewrites go on by themselves until none is left that helps.
    has_rewritten = last is not None and last.proposal.kind == "rewrite"
    left_out = (another_device, rewrite_fixes) if has_rewritten else (another_device,)
    seconds, fixes = failed.case.options.fix_seconds, list[Fix]()
    ends_at = time.monotonic() + seconds
    if (budget := _shrinking_budget(failed)) and (part := smallest_part(failed, budget)):
        failed = failed.with_result(_with_part(failed.result, part.described))
    budget = TrialBudget(MOST_TRIALS, ends_at - time.monotonic())
    search = Search(failed.result, failed.trial, budget)
    for strategy in STRATEGIES if failed.exported else ():
        if not search.kept and strategy not in left_out:
            fixes += strategy(failed, search)
    for candidate in () if search.kept else last_resorts(failed):
        fixes += filter(None, [search.try_candidate(candidate)])
    return min(search.kept, key=_nearness, default=None), tuple(fixes)


def _nearness(progress: Progress) -> tuple[object, ...]:
    result = progress.result
    loss = -(result.accuracy.sqnr_db or 0) if result.shortfalls and result.accuracy else 0
    return result.is_broken, bool(result.shortfalls), loss, cost(result)


def _method_to_look_into(failed: FailedCase) -> str | None:
    result, model = failed.result, failed.model
    if result.method_at_fault in model.methods:
        return result.method_at_fault
    if (
        len(model.methods) > 1
        and result.error
        and not result.error.inconclusive
        and failed.can_check_a_part
    ):
        # All methods are lowered in one call, whose error does not say which it is of.
        for name, method in model.methods.items():
            alone = failed.trial(model.with_only(method), failed.case)
            if alone and alone.fails_like(result):
                return name
    return None


def _lacks_its_place(result: Result) -> bool:
    """Whether the commands are wrong, and the tensors that they wrote do not show where."""
    is_miscompiled = result.wrong_run is not None and result.wrong_run.at_fault == "commands"
    return is_miscompiled and result.status == Status.MISMATCH and not result.compiler_fault


def _with_part(result: Result, part: Shrunk) -> Result:
    result = replace(result, shrunk=part)
    # Without its last op, the part is compiled rightly.
    if _lacks_its_place(result) and not part.cut_short:
        return replace(result, compiler_fault=CompilerFault(**vars(part.places[-1])))
    return result


def _with_causes(failed: FailedCase) -> Result:
    """Blame the layout or the batch size, but only after a variant without it has passed."""
    result, model, case = failed.result, replace(failed.model, metric=None), failed.case

    def passes(model: Model, case: Case) -> bool | None:
        variant = failed.trial(model, case)
        # No conclusion follows from a crash, or from an input that the model itself refuses.
        if variant is None or isinstance(variant.error, TransientError):
            return None
        if _fails_eagerly(variant) and not _fails_eagerly(result):
            return None
        # The question is about the other faults, which a loss of accuracy must not hide.
        fits = not any(budget.excess for budget in variant.budgets)
        return variant.passed or (variant.status == Status.DEGRADED and fits)

    layout_is_cause: bool | None = False
    best = case.target.traits.best_layout
    if result.inputs != model.described_in(best):
        layout_is_cause = passes(model, replace(case, layout=best))
    batch_one_passes = None
    # Export takes a size of 1 for a constant, so it proves nothing about a dynamic batch.
    first = next(iter(case.suited(model).methods.values()))
    if (first.example.batch_size or 1) > 1 and not any(0 in dims for dims in first.dynamic_dims):
        first_rows = model.with_each_method(lambda each: each.with_inputs(Inputs.first_row))
        batch_one_passes = passes(first_rows, case)
    return replace(result, layout_is_cause=layout_is_cause, batch_one_passes=batch_one_passes)


def _fails_eagerly(result: Result) -> bool:
    return result.error is not None and result.error.stage == "eager"
