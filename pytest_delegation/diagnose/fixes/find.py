"""All that is tried for one failure: other settings, and rewrites of the ops at fault."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...backends import resolve_target
from ...backends.target import SuggestsSettings
from ...case import Case
from ...graphs.exported import is_quantized
from ...model import ModelUnderTest
from ...result import Fix, Result, Status
from ..failure import FailedCase, Trials
from ..wording import deciding_figure, what_remains
from .paste import Pastes
from .search import Search

MOST_TRIALS = 12
# No trial begins later than this after the first.
SECONDS = 180


@dataclass(frozen=True)
class Tried:
    fixes: tuple[Fix, ...]
    cut_short: bool


def with_fixes(failure: Result, failed: FailedCase) -> Result:
    tried = failed.remembered(Tried, lambda: _try(failed))
    return replace(failure, fixes=tried.fixes, fixes_cut_short=tried.cut_short)


def _try(failed: FailedCase) -> Tried:
    trials = Trials(failed, most=MOST_TRIALS, seconds=SECONDS)
    settings = list(_settings(failed, trials))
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
                **_outcome(result, failed.result),
            )


def _rewrites(failed: FailedCase, trials: Trials) -> Iterator[Fix]:
    search = Search(failed, trials)
    search.run()
    pastes = Pastes(failed.session.root)
    for paste in pastes.of(search.kept):
        yield Fix(
            kind="rewrite", **vars(paste), helps=True, **_outcome(search.result, failed.result)
        )
    mended = {op for edit in search.kept for op in edit.ops}
    for edit, result in search.refused.items():
        if result and mended.isdisjoint(edit.ops) and not search.result.passed:
            (paste,) = pastes.of([edit])
            fix = Fix(kind="rewrite", **vars(paste), helps=False, **_outcome(result, failed.result))
            # Its faults are inside the new code, which has no place in the user's.
            yield replace(fix, remaining=())


def _outcome(result: Result, failure: Result) -> dict[str, Any]:
    return {
        "status": result.status,
        "layout": result.layout,
        "remaining": what_remains(result),
        "cycles": result.estimates and result.estimates.cycles,
        "ram_bytes": result.memory and result.memory.ram_bytes,
        "figure": deciding_figure(failure, result),
    }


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

    def in_recipe(summary: str, key: str, value: str, definitions: tuple[str, ...] = ()) -> Setting:
        namespace: dict[str, Any] = {}
        exec("\n".join([*definitions, f"value = {value}"]), namespace)
        recipe = replace(model.recipe, **{key: namespace["value"]})
        return Setting(summary, f"{key}={value}", replace(model, recipe=recipe), case, definitions)

    suggests = case.target if isinstance(case.target, SuggestsSettings) else None
    # A simulator and its runner are built for one NPU.
    other = suggests.other_family if suggests and case.options.numerics != "fvp" else None
    if failure.is_broken and is_left_float(failed) and case.target.traits.has_quantizer:
        yield in_recipe("a quantized model", "quantize", "True")
    elif failure.is_broken and other:
        changed = replace(case, target=resolve_target(other))
        yield Setting(f"another {case.target.traits.device}", f'target="{other}"', model, changed)
    # Vela loses outputs among the transposes that an input in another order needs.
    is_dropped = any(fault.kind == "interface" for fault in failure.device_faults)
    if is_dropped and model.example.in_layout("channels_last").describe() != failure.inputs:
        changed = replace(case, layout="channels_last")
        summary = "inputs that the firmware feeds in channels-last order"
        yield Setting(summary, 'layouts="channels_last"', model, changed)
    lacks_ram = any(budget.name == "max_ram" and budget.excess for budget in failure.budgets)
    has_float_io = failure.memory and failure.memory.float_io_bytes
    if lacks_ram and has_float_io and not is_left_float(failed):
        yield in_recipe("integer inputs and outputs", "quantized_io", "True")
    definitions = suggests.sixteen_bits if suggests else ()
    if failure.status == Status.DEGRADED and definitions and not is_quantized(failed.program):
        yield in_recipe("16-bit activations", "quantizer", "sixteen_bits", definitions)
