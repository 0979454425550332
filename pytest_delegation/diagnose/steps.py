"""What is found out about a failure: its cause, the smallest part that has it, and fixes."""

from dataclasses import replace

from ..case import Case
from ..errors import InternalError
from ..findings import CompilerFault, TransientError
from ..inputs.example import Inputs
from ..isolation.blame import bugs_as_internal_errors
from ..model import ModelUnderTest
from ..pipeline.files import StageFiles
from ..result import Result, Shrunk, Status
from .failure import FailedCase
from .fixes.find import with_fixes
from .method import among_the_others, method_alone
from .shrink import smallest_part


def diagnose(failed: FailedCase, files: StageFiles, *, find_causes: bool) -> Result:
    # What quantization loses does not depend on layout or batch size.
    if find_causes and failed.result.status != Status.DEGRADED:
        failed = replace(failed, result=_with_causes(failed))
    result, options, whole = failed.result, failed.case.options, failed.model
    shrinks = options.shrink or _lacks_its_place(result)
    # The user's function takes the whole model, so it cannot lower a changed method.
    if not (shrinks or options.fixes) or (whole.methods and whole.recipe.lower):
        return result
    try:
        with bugs_as_internal_errors():
            failed = method_alone(failed)
            if shrinks and failed.exported and (part := smallest_part(failed)):
                result = _with_part(result, part.described)
                failed = replace(failed, result=result)
                if options.shrink:
                    files.narrow_to(part.model, part.case)
            if options.fixes and failed.exported:
                result = with_fixes(result, among_the_others(failed, whole))
    except InternalError as error:
        # The verdict stands, and is worth more to the user than our traceback alone.
        return result.with_warnings(f"Looking further into the failure crashed. {error}")
    return result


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

    def passes(model: ModelUnderTest, case: Case) -> bool | None:
        variant = failed.try_variant(model, case)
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
    is_dynamic = any(0 in dims for dims in model.on(case.target).dynamic_dims)
    if (model.example.batch_size or 1) > 1 and not is_dynamic:
        first_rows = model.with_each(lambda each: each.with_inputs(Inputs.first_row))
        batch_one_passes = passes(first_rows, case)
    return replace(result, layout_is_cause=layout_is_cause, batch_one_passes=batch_one_passes)


def _fails_eagerly(result: Result) -> bool:
    return result.error is not None and result.error.stage == "eager"
