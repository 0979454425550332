"""Quantize a model anew, into the reference model that a finished program is held against."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..backends.target import RoundsWeightsTwoWays
from ..core.errors import DelegationSetupError, StageFailure
from ..core.options import SOUND_SQNR
from ..execute.compare import sqnr
from ..execute.float_io import Conversions
from ..execute.graphs.method import method_of
from ..execute.graphs.quantization import Quantization, Span
from ..execute.graphs.runnable import GraphRunner, RunnableGraph
from ..execute.layouts import is_float_tensor
from ..model.example import Inputs
from ..model.model import Method, Model
from ..model.state import with_state
from .case import Case
from .export import export_methods
from .files import NO_FILES
from .graphs import Exported, Quantized, graphs_of
from .quantize import quantize
from .user_function import FunctionCall


def requantized(
    model: Model, call: FunctionCall | None, case: Case, root: Path
) -> dict[str, Quantized]:
    """`call` is that of the model's `lower` function, which then has done the quantizing."""
    try:
        exported = export_methods(model, case, root, NO_FILES)
    except StageFailure as failure:
        if failure.error.stage == "eager":
            raise
        # The script that made the program may have exported in the other way.
        model = model.with_recipe(strict=not model.recipe.strict)
        exported = export_methods(model, case, root, NO_FILES)
    if call:
        return call.quantized(exported)
    if (kept := _with_buffers_kept(model, exported)) is not model:
        model, exported = kept, export_methods(kept, case, root, NO_FILES)
    return quantize(exported, model, case, root, NO_FILES)


def _with_buffers_kept(model: Model, exported: Mapping[str, Exported]) -> Model:
    """Converting makes a constant of a buffer that a method only reads."""
    if len(model.methods) == 1:
        return model
    graphs = {name: RunnableGraph(each.program) for name, each in exported.items()}
    runner = GraphRunner(graphs, model.buffer_names)
    for name, method in model.methods.items():
        if read := tuple(n for n in runner.used_by(name) if n not in runner.updated_by(name)):
            model = model.with_method(replace(method, module=method_of(model.module, name, read)))
    return model


def requantized_per_tensor(model: Model, case: Case, root: Path) -> dict[str, RunnableGraph] | None:
    """With one scale for each weight tensor. None if the program cannot have been made so."""
    target, recipe = case.target, model.recipe
    is_known = (
        recipe.lower or not recipe.quantize or any(m.quantizer for m in model.methods.values())
    )
    if is_known or not isinstance(target, RoundsWeightsTwoWays):
        return None
    model = model.with_each_method(partial(replace, quantizer=target.per_tensor_quantizer))
    try:
        return graphs_of(requantized(model, None, case, root))
    except DelegationSetupError:
        # The model came quantized.
        return None


# The data to calibrate on. `takes` says how the finished program quantizes each input.


_SYNTHETIC_SAMPLES = 8
_WITHOUT_RANGE = (-3.0, 3.0)
# One sample seldom fills more than this of a range that many have set.
_SHARE_OF_RANGE = 2 / 3


def fitted(example: Inputs, takes: Conversions) -> Inputs:
    """The example, with each tensor that the program's range does not suit moved into it.

    Such a tensor is taken for a placeholder, as `torch.randn` is for a model of pixels.
    """

    def within(leaf: Any, conversion: Quantization | None) -> Any:
        if not (conversion and is_float_tensor(leaf) and (span := Span.of(leaf)).width):
            return leaf
        if sqnr(leaf, conversion.rounded(leaf.float())) >= SOUND_SQNR:
            return leaf
        low, high = conversion.float_range
        # Zero stays where it is, unless the range lies mostly to one side of it.
        factor = min(end / own for end, own in ((low, span.low), (high, span.high)) if own)
        if span.low < 0 < span.high and factor * span.width > (high - low) / 2:
            return leaf * factor * _SHARE_OF_RANGE
        from_the_middle = _SHARE_OF_RANGE * ((leaf - span.low) / span.width - 1 / 2)
        return torch.empty_like(leaf).copy_((low + high) / 2 + from_the_middle * (high - low))

    leaves = tuple(map(within, example.leaves, takes))
    is_same = all(one is other for one, other in zip(leaves, example.leaves, strict=True))
    return example if is_same else replace(example, leaves=leaves)


def with_calibration(model: Model, takes: Mapping[str, Conversions]) -> Model:
    """The model with data to calibrate on: the user's, or samples like the example."""

    def calibrated(method: Method) -> Method:
        if method.has_data:
            return replace(method, calibration=method.calibration or method.evaluation)
        if example_is_data(method, takes[method.name]):
            return method
        return replace(method, calibration=synthetic_samples(method, takes[method.name]))

    return with_state(model.with_each_method(calibrated))


def example_is_data(method: Method, takes: Conversions) -> bool:
    """Whether the example alone is data. A tensor of zeros or ones hardly reaches the weights."""
    example = method.example
    varies = all(Span.of(each).width for each in example.tensors if each.is_floating_point())
    return varies and fitted(example, takes) is example and not method.state


def synthetic_samples(method: Method, takes: Conversions) -> list[Inputs]:
    """The example, and samples with its values in other orders. Seeded values replace constants."""
    generator = torch.Generator().manual_seed(0)

    def varied(leaf: Any, conversion: Quantization | None) -> Any:
        if not is_float_tensor(leaf) or Span.of(leaf).width:
            return leaf
        low, high = conversion.float_range if conversion else _WITHOUT_RANGE
        # The mean of three has few values near the ends, as real data has.
        share = torch.rand(3, *leaf.shape, generator=generator).mean(0)
        return torch.empty_like(leaf).copy_(low + share * (high - low))

    example = fitted(method.example, takes)
    copies = (example.shuffled(generator) for _ in range(_SYNTHETIC_SAMPLES - 1))
    others = [replace(each, leaves=tuple(map(varied, each.leaves, takes))) for each in copies]
    return [example, *others] if example.tensors else [example]
