"""How far the elements of a tensor are off, in just the detail that any limit needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Distances:
    # Each number of steps, and how many elements are off by it.
    counts: tuple[tuple[float, int], ...]
    # Along dim 1.
    largest_by_channel: tuple[float, ...]

    @classmethod
    def of(cls, steps: Tensor) -> Distances:
        values, counts = steps.double().unique(return_counts=True)
        largest = steps.movedim(1, 0).flatten(1).amax(1).tolist() if steps.ndim > 1 else ()
        return cls(tuple(zip(values.tolist(), counts.tolist(), strict=True)), tuple(largest))

    def elements_beyond(self, limit: float) -> int:
        return sum(count for steps, count in self.counts if steps > limit)

    def channels_beyond(self, limit: float) -> tuple[int, ...]:
        return tuple(n for n, steps in enumerate(self.largest_by_channel) if steps > limit)
