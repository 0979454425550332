"""The user's model with its inputs and its recipe."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from torch import nn

from ..inputs.example import Inputs
from ..inputs.spread import spread
from ..records.recipe import Recipe

_MOST_COMPARED = 8


@dataclass(frozen=True, kw_only=True)
class ModelUnderTest:
    # What reports call it.
    name: str
    module: nn.Module
    example: Inputs
    # Can be iterated over any number of times.
    calibration: Iterable[Inputs] | None
    recipe: Recipe

    def with_inputs(self, change: Callable[[Inputs], Inputs]) -> ModelUnderTest:
        """The same model, with `change` applied to the example and to each calibration sample."""
        calibration = None if self.calibration is None else _Changed(self.calibration, change)
        return replace(self, example=change(self.example), calibration=calibration)

    def in_layout(self, layout: str) -> ModelUnderTest:
        return self.with_inputs(lambda inputs: inputs.in_layout(layout))

    def calibration_samples(self) -> Iterable[Inputs]:
        return [self.example] if self.calibration is None else self.calibration

    def compared_samples(self) -> dict[str, Inputs]:
        """Those on which the lowered program may be run, the most telling first."""
        samples = {"the example input": self.example}
        for number, sample in spread(self.calibration or (), _MOST_COMPARED - 1):
            name = f"calibration sample {number}" if number else "the first calibration sample"
            samples[name] = sample
        return samples


@dataclass(frozen=True)
class _Changed:
    """Like `map`, but it can be iterated over again."""

    samples: Iterable[Inputs]
    change: Callable[[Inputs], Inputs]

    def __iter__(self) -> Iterator[Inputs]:
        return map(self.change, self.samples)
