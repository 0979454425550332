"""Quantize a model anew, to see how near to it a finished program of it should be."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..backends.target import RoundsWeightsTwoWays
from ..case import Case
from ..errors import DelegationSetupError, StageFailure
from ..graphs.method import method_of
from ..graphs.run import Program
from ..graphs.turns import Turns
from ..inputs.example import Inputs
from ..model import ModelUnderTest
from ..numerics.expected import Leaves
from ..numerics.file_boundary import conversions_of
from ..programs import Exported, Quantized
from ..session import Session
from .export import export_methods
from .files import NO_FILES
from .own_function import call_own_function
from .quantize import quantize

_MADE_UP_SAMPLES = 4
_FEW_VALUES = 3
_PROBES = 7


def quantized_anew(model: ModelUnderTest, case: Case, session: Session) -> dict[str, Quantized]:
    if model.recipe.lower:
        model = call_own_function(model, case, session, NO_FILES)
    try:
        exported = export_methods(model, case, session, NO_FILES)
    except StageFailure as failure:
        if failure.error.stage == "eager":
            raise
        # The script that made the program may have exported in the other way.
        strict = not model.recipe.strict
        model = model.with_each(lambda m: replace(m, recipe=replace(m.recipe, strict=strict)))
        exported = export_methods(model, case, session, NO_FILES)
    if not model.recipe.lower and (mended := _with_buffers_kept(model, exported)):
        model, exported = mended, export_methods(mended, case, session, NO_FILES)
    return quantize(exported, model, case, session, NO_FILES)


def _with_buffers_kept(
    model: ModelUnderTest, exported: Mapping[str, Exported]
) -> ModelUnderTest | None:
    """Converting makes a constant of a buffer that a method only reads. None if there is none."""
    if not model.methods:
        return None
    turns = Turns.of({n: Program(each.program) for n, each in exported.items()}, model.buffer_names)
    changed = {
        name: replace(each, module=method_of(each.users_module, name, read))
        for name, each in model.methods.items()
        if (read := tuple(n for n in turns.used_by(name) if n not in turns.updated_by(name)))
    }
    return model.with_methods({**model.methods, **changed}) if changed else None


def other_twin(model: ModelUnderTest, case: Case, session: Session) -> dict[str, Quantized] | None:
    target = case.target
    recipes = [each.recipe for each in model.by_method.values()]
    is_known = any(recipe.quantizer or recipe.lower or not recipe.quantize for recipe in recipes)
    if is_known or not isinstance(target, RoundsWeightsTwoWays):
        return None
    recipe = replace(model.recipe, quantizer=target.per_tensor_quantizer)
    try:
        return quantized_anew(model.with_each(partial(replace, recipe=recipe)), case, session)
    except DelegationSetupError:
        # The model came quantized.
        return None


def calls_before(method: str, model: ModelUnderTest) -> list[tuple[str, Leaves]]:
    """A call of each other method, in their order, so that their buffers hold something."""
    names = list(model.by_method)
    others = names[names.index(method) + 1 :] + names[: names.index(method)]
    return [(name, telling_samples(model.methods[name])[0]) for name in others]


def after_calls(
    calls: Sequence[tuple[str, Leaves]],
    method: str,
    programs: Mapping[str, Program],
    model: ModelUnderTest,
) -> Program:
    """The method, starting from the state that these calls leave."""
    turns = Turns.of(programs, model.buffer_names)
    for name, leaves in calls:
        turns.values_of(name, leaves, ())
    return turns.from_here(method)


def telling_samples(model: ModelUnderTest) -> list[Leaves]:
    """With calibration data, the example may be a placeholder that the twin would clip."""
    example, *others = model.compared_samples().values()
    return [
        each.leaves for each in (others if model.calibration is not None else [example, *others])
    ]


def with_probes(model: ModelUnderTest, twin: Program) -> ModelUnderTest | None:
    """One or two scores on one example can agree by chance. Shuffled copies of it show more."""
    outputs = twin.values_of(model.example.leaves, twin.outputs)
    count = sum(output.numel() for output in outputs if isinstance(output, Tensor))
    has_data = model.calibration is not None or model.evaluation is not None
    if count >= _FEW_VALUES or not count or has_data or model.recipe.lower:
        return None
    generator = torch.Generator().manual_seed(0)
    return replace(model, calibration=[model.example.shuffled(generator) for _ in range(_PROBES)])


def with_varied_data(model: ModelUnderTest) -> ModelUnderTest:
    """An example of zeros or ones hardly reaches the weights, and is no data to calibrate on."""
    floats = [tensor for tensor in model.example.tensors if tensor.is_floating_point()]
    varies = not floats or any(each.min() < each.max() for each in floats)
    if varies or model.calibration is not None:
        return model
    if model.evaluation is not None:
        return replace(model, calibration=model.evaluation)
    assert model.program is not None
    parsed = model.program.file.program
    plans = [plan for plan in parsed.execution_plan if plan.name == (model.method or "forward")]
    takes = conversions_of(parsed, plans[0], "input") if plans else []
    generator = torch.Generator().manual_seed(0)

    def made_up(position: int, leaf: object) -> object:
        if not isinstance(leaf, Tensor) or not leaf.is_floating_point():
            return leaf
        conversion = takes[position] if position < len(takes) else None
        low, high = conversion.float_range if conversion else (-3.0, 3.0)
        # The mean of three has few values near the ends, as real data has.
        share = torch.rand(3, *leaf.shape, generator=generator).mean(0)
        return torch.empty_like(leaf).copy_(low + share * (high - low))

    example = model.example
    samples = [
        Inputs(tuple(made_up(*each) for each in enumerate(example.leaves)), example.structure)
        for _ in range(_MADE_UP_SAMPLES)
    ]
    return replace(model, calibration=samples)
