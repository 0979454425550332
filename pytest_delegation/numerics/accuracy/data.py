"""The samples on which accuracy is judged."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from ...inputs.example import Inputs


@dataclass(frozen=True)
class JudgedData:
    name: Literal["evaluation", "calibration", "example"]
    # Can be iterated over any number of times.
    samples: Iterable[Inputs]
    # How many rows of the last sample only fill up its batch.
    filler_rows: int = 0

    def with_real_rows(self) -> Iterator[tuple[Inputs, int]]:
        last = sum(1 for _ in self.samples) - 1
        for number, sample in enumerate(self.samples):
            filler = self.filler_rows if number == last else 0
            yield sample, max(1, (sample.batch_size or 1) - filler)

    def sample(self, number: int) -> Inputs:
        return next(islice(self.samples, number, None))
