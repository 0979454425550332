"""Quantize a model anew, to see how near to it a finished program of it should be."""

from dataclasses import replace

import torch
from torch import Tensor

from ..backends.target import RoundsWeightsTwoWays
from ..case import Case
from ..errors import DelegationSetupError, StageFailure
from ..graphs.run import Program
from ..inputs.example import Inputs
from ..model import ModelUnderTest
from ..numerics.expected import Leaves
from ..numerics.file_boundary import conversions_of
from ..programs import Quantized
from ..session import Session
from .eager import run_eagerly
from .export import export
from .files import NO_FILES
from .own_function import call_own_function
from .quantize import quantize

_MADE_UP_SAMPLES = 4
_FEW_VALUES = 3
_PROBES = 7


def quantized_anew(model: ModelUnderTest, case: Case, session: Session) -> Quantized:
    if model.recipe.lower:
        model = call_own_function(model, case, session, NO_FILES)
    run_eagerly(model, session)
    try:
        exported = export(model, case, session, NO_FILES)
    except StageFailure:
        # The script that made the program may have exported in the other way.
        model = replace(model, recipe=replace(model.recipe, strict=not model.recipe.strict))
        exported = export(model, case, session, NO_FILES)
    return quantize(exported, model, case, session, NO_FILES)


def other_twin(model: ModelUnderTest, case: Case, session: Session) -> Program | None:
    recipe, target = model.recipe, case.target
    is_known = recipe.quantizer or recipe.lower or not recipe.quantize
    if is_known or not isinstance(target, RoundsWeightsTwoWays):
        return None
    model = replace(model, recipe=replace(recipe, quantizer=target.per_tensor_quantizer))
    try:
        return quantized_anew(model, case, session).runnable
    except DelegationSetupError:
        # The model came quantized.
        return None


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
    if count >= _FEW_VALUES or has_data or model.recipe.lower:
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
    plans = [plan for plan in parsed.execution_plan if plan.name == "forward"]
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
