"""What is found out about a failure, by trials: its cause, its smallest part, and fixes."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from ..build.case import Case
from ..build.user_function import MustWrite
from ..core.errors import InternalError
from ..core.faults import Status
from ..core.findings import CompilerFault, TransientError
from ..core.result import Fix, QuickTrial, Result, Shrunk
from ..model.example import Inputs
from ..model.model import Model
from ..upstream.blame import bugs_as_internal_errors
from .accuracy import accuracy_fixes
from .failure import FailedCase
from .search import Search, TrialBudget
from .settings import setting_fixes
from .shrink import Part, smallest_part
from .source import rewrite_fixes

FIX_BUDGET = TrialBudget(trials=18, seconds=360)
# In the order in which they are tried. Their fixes are listed the other way round.
STRATEGIES: tuple[Callable[[FailedCase, Search], Iterable[Fix]], ...] = (
    setting_fixes,
    rewrite_fixes,
    accuracy_fixes,
)


@dataclass(frozen=True)
class FoundFixes:
    fixes: tuple[Fix, ...]
    quick_trials: tuple[QuickTrial, ...]
    cut_short: bool


def diagnose(failed: FailedCase) -> tuple[Result, Part | None]:
    """The result with all that was found out, and the smallest part if the user asked for that."""
    # After a crash or a time-out, a second lowering that passes would prove nothing. What
    # quantization loses does not depend on layout or batch size.
    is_transient = isinstance(failed.result.error, TransientError)
    if not is_transient and failed.result.status != Status.DEGRADED:
        failed = replace(failed, result=_with_causes(failed))
    result, options, part = failed.result, failed.case.options, None
    shrinks = (options.shrink or _lacks_its_place(result)) and _can_check_a_part(failed.model)
    if not (shrinks or options.fixes):
        return result, None
    try:
        with bugs_as_internal_errors():
            failed = replace(failed, method_name=_method_to_look_into(failed))
            if shrinks and failed.exported and (part := smallest_part(failed)):
                result = _with_part(result, part.described)
                failed = replace(failed, result=result)
            if options.fixes and failed.exported:
                result = with_fixes(failed)
    except InternalError as error:
        # The verdict stands, and is worth more to the user than our traceback alone.
        result = result.with_warnings(f"Looking further into the failure crashed. {error}")
    return result, part if options.shrink else None


def with_fixes(failed: FailedCase) -> Result:
    def find() -> FoundFixes:
        search, fixes = Search(failed.result, failed.trial, FIX_BUDGET), list[Fix]()
        for strategy in STRATEGIES:
            # A `lower` function that cannot be kept from the user's files cannot be tried.
            with suppress(MustWrite):
                fixes[:0] = strategy(failed, search)
        return FoundFixes(tuple(fixes), tuple(search.quick_trials), search.cut_short)

    found = failed.remembered(FoundFixes, find)
    return replace(
        failed.result,
        fixes=found.fixes,
        quick_trials=found.quick_trials,
        fixes_cut_short=found.cut_short,
    )


def _can_check_a_part(model: Model) -> bool:
    """A `lower` function for several methods takes nothing but the whole model."""
    return not (model.has_named_methods and model.recipe.lower)


def _method_to_look_into(failed: FailedCase) -> str | None:
    result, model = failed.result, failed.model
    if result.method_at_fault in model.methods:
        return result.method_at_fault
    if (
        len(model.methods) > 1
        and result.error
        and not result.error.inconclusive
        and _can_check_a_part(model)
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
