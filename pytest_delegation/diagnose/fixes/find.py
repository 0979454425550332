"""All that is tried for one failure: other settings, and rewrites of the ops at fault."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ...accuracy.wording import is_poor_anyway
from ...backends import resolve_target
from ...backends.target import SuggestsSettings
from ...case import Case
from ...graphs.exported import is_quantized
from ...isolation.output import muted
from ...model import ModelUnderTest, private_copy
from ...placement.reasons import FLOAT_BIAS
from ...result import Fix, Result, Status
from ..failure import FailedCase, Trials, outcome_of
from ..rescue.search import Rescue, rescue
from .paste import Pastes
from .search import Search
from .state import sharing_scales, taking_the_buffers, writing_back

MOST_TRIALS = 12
# No trial begins later than this after the first.
SECONDS = 180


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
        *_settings(failed, trials),
    ]
    can_rewrite = failed.result.is_broken and not _needs_quantizing(failed)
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
                definitions=setting.definitions,
                helps=result.passed or is_a_start,
                **outcome_of(result, failed.result),
            )


def _rewrites(failed: FailedCase, trials: Trials) -> Iterator[Fix]:
    search = Search(failed, trials)
    search.run()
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


@dataclass(frozen=True)
class Setting:
    """A setting other than the user's, with the model and case that have it."""

    summary: str
    code: str
    model: ModelUnderTest
    case: Case
    definitions: tuple[str, ...] = ()


def is_left_float(failed: FailedCase) -> bool:
    recipe = failed.model.recipe
    return not (recipe.quantize or recipe.lower or is_quantized(failed.program))


def settings_for(failed: FailedCase) -> Iterator[Setting]:
    failure, model, case = failed.result, failed.model, failed.case
    # The user's own function has its settings inside it.
    if model.recipe.lower:
        return

    def switched_on(summary: str, key: str) -> Setting:
        values: dict[str, Any] = {key: True}
        recipe = replace(model.recipe, **values)
        return Setting(summary, f"{key}=True", replace(model, recipe=recipe), case)

    suggests = case.target if isinstance(case.target, SuggestsSettings) else None
    # A simulator and its runner are built for one NPU.
    other = suggests.other_family if suggests and case.options.numerics != "fvp" else None
    if failure.spoilt_state and failure.status == Status.MISMATCH:
        return
    if failure.is_broken and is_left_float(failed) and case.target.traits.has_quantizer:
        yield switched_on("a quantized model", "quantize")
    elif failure.is_broken and other:
        changed = replace(case, target=resolve_target(other))
        yield Setting(f"another {case.target.traits.device}", f'target="{other}"', model, changed)
    # Vela loses outputs among the transposes that an input in another order needs.
    is_dropped = any(fault.kind == "interface" for fault in failure.device_faults)
    if is_dropped and (failed.whole or model).described_in("channels_last") != failure.inputs:
        changed = replace(case, layout="channels_last")
        summary = "inputs that the firmware feeds in channels-last order"
        yield Setting(summary, 'layouts="channels_last"', model, changed)
    lacks_ram = any(budget.name == "max_ram" and budget.excess for budget in failure.budgets)
    has_float_io = failure.memory and failure.memory.float_io_bytes
    if lacks_ram and has_float_io and not is_left_float(failed):
        yield switched_on("integer inputs and outputs", "quantized_io")
    if any(op.reason == FLOAT_BIAS for op in failure.unwanted_ops) and not failed.whole:
        yield from _with_integer_biases(model, case)


_BIAS_PASS = (
    "from executorch.backends.transforms import quantize_fused_convbn_bias_pass as bias_pass",
)
_BIAS_CODE = "model = bias_pass.QuantizeFusedConvBnBiasAtenPass()(model).graph_module"


def _with_integer_biases(model: ModelUnderTest, case: Case) -> list[Setting]:
    namespace = {"model": private_copy(model.module)}
    # Older releases lack the pass, and it takes only a module that is converted as a whole.
    with suppress(ImportError, AttributeError), muted():
        exec("\n".join([*_BIAS_PASS, _BIAS_CODE]), namespace)
        mended = replace(model, module=namespace["model"])
        summary = "quantize the biases, after convert_pt2e"
        return [Setting(summary, _BIAS_CODE, mended, case, _BIAS_PASS)]
    return []
