"""The fix for a model that takes uint8, and casts it to float on the CPU."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ...backends.target import SuggestsSettings
from ...graphs.exported import is_quantized
from ...result import Fix
from ..failure import FailedCase, Trials
from ..rescue.code import Step, fix_of
from ..rescue.trials import QuickTrials
from ..wording import casts_uint8

_GOES = (
    "The model stays as it is, and the firmware feeds the same bytes. Give the check this in "
    "place of the inputs, and make your other data float too"
)


def taking_bytes(failed: FailedCase, trials: Trials) -> Iterator[Fix]:
    """A float input that is quantized with a scale of 1 is that uint8 input again."""
    model, target = failed.model, failed.case.target
    # These call the model with inputs of their own.
    is_bound = model.recipe.lower or model.metric or model.state or failed.whole
    has_only_bytes = all(each.dtype == torch.uint8 for each in model.example.tensors)
    if is_bound or not has_only_bytes or not casts_uint8(failed.result):
        return
    setting = target.uint8_io() if isinstance(target, SuggestsSettings) else None
    if setting is None or is_quantized(failed.program):
        return
    imports, statements = setting
    plan = (Step("uint8 inputs and outputs", statements, imports),)
    floats = model.with_inputs(lambda inputs: inputs.map(torch.Tensor.float))
    floats = replace(floats, recipe=replace(model.recipe, quantized_io=True))
    variant = QuickTrials(replace(failed, model=floats)).variant(plan)
    if result := trials.check(variant, failed.case):
        taken = {(t.dtype, t.scale, t.zero_point) for t in result.program_inputs if t}
        helps = taken == {("uint8", 1.0, 0)} and not result.error and not casts_uint8(result)
        fix = fix_of(plan, result, failed, helps=helps)
        is_one = len(model.example.leaves) == 1 and not model.inputs_are_a_tuple
        inputs = "inputs.float()" if is_one else "tuple(x.float() for x in inputs)"
        yield replace(fix, code=f"{inputs}, {fix.code}, quantized_io=True", goes=_GOES)
