"""The ranges that inputs take, and whether one suits another."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from .example import Inputs

# A range is far outside another if both together are this many times as wide as the other,
_FAR = 4
# and a sliver of it if it would get fewer than 8 of 256 steps.
_SLIVER = 1 / 32


@dataclass(frozen=True)
class Span:
    low: float
    high: float

    @classmethod
    def of(cls, values: Tensor) -> Span:
        finite = values[values.isfinite()]
        return cls(float(finite.min()), float(finite.max())) if finite.numel() else cls(0.0, 0.0)

    def __or__(self, other: Span) -> Span:
        return Span(min(self.low, other.low), max(self.high, other.high))

    def __str__(self) -> str:
        return f"{self.low + 0.0:.3g} to {self.high + 0.0:.3g}"

    @property
    def width(self) -> float:
        return self.high - self.low

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def misfit(self, calibrated: Span) -> str | None:
        """How it fails to suit the calibrated range, in words that go before that range."""
        if (self | calibrated).width > _FAR * calibrated.width:
            return "far outside"
        # A quantized range always includes zero.
        if (self | _ZERO).width < _SLIVER * (calibrated | _ZERO).width:
            return "a sliver of"
        return None


_ZERO = Span(0.0, 0.0)


def float_spans(samples: Iterable[Inputs]) -> dict[int, Span]:
    """Over all samples, by the position of each float tensor among the inputs."""
    spans: dict[int, Span] = {}
    for sample in samples:
        for position, tensor in enumerate(sample.tensors):
            if tensor.is_floating_point():
                span = Span.of(tensor)
                spans[position] = spans.get(position, span) | span
    return spans
