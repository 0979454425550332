"""The user's model with its inputs and its recipe."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from torch import nn

from ..inputs.example import Inputs
from ..records.recipe import Recipe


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
        samples = {"the example input": self.example}
        if self.calibration is not None:
            samples["the first calibration sample"] = next(iter(self.calibration))
        return samples


@dataclass(frozen=True)
class _Changed:
    """Like `map`, but it can be iterated over again."""

    samples: Iterable[Inputs]
    change: Callable[[Inputs], Inputs]

    def __iter__(self) -> Iterator[Inputs]:
        return map(self.change, self.samples)
