"""All that goes into one lowering, and all that it leaves behind."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import nn

from ..backends.protocol import Target
from ..inputs.example import Inputs
from ..records.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class Job:
    model: nn.Module
    given_example: Inputs
    given_calibration: Iterable[Inputs]
    recipe: Recipe
    target: Target
    layout: str
    numerics: str
    tolerance: float | None
    first_row_only: bool = False

    def example(self) -> Inputs:
        return self._laid_out(self.given_example)

    def calibration(self) -> Iterator[Inputs]:
        return map(self._laid_out, self.given_calibration)

    def compared_samples(self) -> dict[str, Inputs]:
        samples = {"the example input": self.example()}
        first = next(iter(self.given_calibration))
        if first is not self.given_example:
            samples["the first calibration sample"] = self._laid_out(first)
        return samples

    def _laid_out(self, inputs: Inputs) -> Inputs:
        return (inputs.first_row() if self.first_row_only else inputs).in_layout(self.layout)


@dataclass
class Evidence:
    """Files for `--delegation-artifacts`, and saved programs by the stage that made them."""

    files: dict[str, bytes] = field(default_factory=dict)
    programs: dict[str, bytes] = field(default_factory=dict)
