"""The user's model with its inputs and its recipe."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ..backends.protocol import Target
from ..inputs.dynamic import DynamicDims
from ..inputs.example import Inputs
from ..inputs.spread import spread
from ..numerics.accuracy.data import JudgedData
from ..records.recipe import Recipe

_MOST_COMPARED = 8
_MOST_JUDGED = 32


@dataclass(frozen=True, kw_only=True)
class ModelUnderTest:
    # What reports call it.
    name: str
    module: nn.Module
    example: Inputs
    # Both can be iterated over any number of times.
    calibration: Iterable[Inputs] | None
    evaluation: Iterable[Inputs] | None
    # How many rows of the last evaluation sample only fill up its batch.
    filler_rows: int
    metric: Callable[[nn.Module], Any] | None
    recipe: Recipe
    dynamic_dims: DynamicDims
    # Whether it is exported with gradients on. The user's own code decides.
    gradients: bool
    # The user's `lower` gets them in the form in which they were given.
    inputs_are_a_tuple: bool

    def with_inputs(self, change: Callable[[Inputs], Inputs]) -> ModelUnderTest:
        """The same model, with `change` applied to the example and to each sample."""
        calibration, evaluation = (
            None if samples is None else _Changed(samples, change)
            for samples in (self.calibration, self.evaluation)
        )
        example = change(self.example)
        return replace(self, example=example, calibration=calibration, evaluation=evaluation)

    def in_layout(self, layout: str) -> ModelUnderTest:
        return self.with_inputs(lambda inputs: inputs.in_layout(layout))

    def on(self, target: Target) -> ModelUnderTest:
        """Without what the target cannot do."""
        recipe = self.recipe
        if not (target.has_quantizer or recipe.quantizer or recipe.lower):
            recipe = replace(recipe, quantize=False)
        dims = self.dynamic_dims if target.takes_dynamic_shapes else ()
        return replace(self, recipe=recipe, dynamic_dims=dims)

    def at_one_size(self) -> ModelUnderTest:
        """That of the example. The samples go too, since they may have others."""
        if not self.dynamic_dims:
            return self
        return replace(self, dynamic_dims=(), calibration=None, evaluation=None, filler_rows=0)

    def calibration_samples(self) -> Iterable[Inputs]:
        return [self.example] if self.calibration is None else self.calibration

    def compared_samples(self) -> dict[str, Inputs]:
        """Those on which the lowered program may be run, the most telling first."""
        samples = {"the example input": self.example}
        for role, data in (("calibration", self.calibration), ("evaluation", self.evaluation)):
            room = _MOST_COMPARED - len(samples)
            for number, sample in spread(data, room) if data is not None and room else ():
                samples[f"{role} sample {number}" if number else f"the first {role} sample"] = (
                    sample
                )
        return samples

    def judged_data(self) -> JudgedData:
        """What the quantized model is held against the float model on."""
        if self.evaluation is not None:
            return JudgedData("evaluation", self.evaluation, self.filler_rows)
        if self.calibration is not None:
            samples = [sample for _, sample in spread(self.calibration, _MOST_JUDGED)]
            return JudgedData("calibration", samples)
        return JudgedData("example", [self.example])


@dataclass(frozen=True)
class _Changed:
    """Like `map`, but it can be iterated over again."""

    samples: Iterable[Inputs]
    change: Callable[[Inputs], Inputs]

    def __iter__(self) -> Iterator[Inputs]:
        return map(self.change, self.samples)
