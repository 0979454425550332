"""The ranges that inputs take, and whether the calibration data's range suits them."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor

from ..inputs.example import Inputs
from ..model import JudgedData
from ..options import POOR_SQNR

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
        """How this range fails to suit the calibrated one: "far outside" or "a sliver of" it."""
        if (self | calibrated).width > _FAR * calibrated.width:
            return "far outside"
        # A quantized range always includes zero.
        if (self | _ZERO).width < _SLIVER * (calibrated | _ZERO).width:
            return "a sliver of"
        return None


_ZERO = Span(0.0, 0.0)


def float_spans(samples: Iterable[Inputs]) -> dict[int, Span]:
    """The range of each float input over all samples, by its position among the inputs."""
    spans: dict[int, Span] = {}
    for sample in samples:
        for position, tensor in enumerate(sample.tensors):
            if tensor.is_floating_point():
                span = Span.of(tensor)
                spans[position] = spans.get(position, span) | span
    return spans


def calibration_warnings(
    calibrated: Mapping[int, Span],
    example: Inputs,
    example_sqnr: Callable[[], float | None],
    state: Container[int] = (),
) -> list[str]:
    """Warn of an example unlike the calibration data. It may be a placeholder, so it passes."""
    warnings = []
    for position, span in float_spans([example]).items():
        theirs = calibrated[position]
        if not theirs.width:
            warnings.append(
                f"Input {position} is {theirs.low + 0.0:g} throughout calibration, so its range is "
                "unknown and this pass proves little. Calibrate with the values that it really "
                "takes; for a recurrent state, give the check state={input: output}."
            )
        # A state usually starts at zero.
        if position not in state and (misfit := span.misfit(theirs)):
            sqnr = example_sqnr()
            cost = (
                f" SQNR is only {sqnr:g} dB on it." if sqnr is not None and sqnr < POOR_SQNR else ""
            )
            warnings.append(
                f"Input {position} of the example spans {span}, {misfit} the calibration data's "
                f"{theirs}.{cost} If the example is real data, calibrate with data like it."
            )
    return warnings


def calibration_problem(
    calibrated: Mapping[int, Span], data: JudgedData, typical: Inputs
) -> str | None:
    """How calibration fails to suit the sample that stands for the judged data."""
    for position, span in float_spans([typical]).items():
        if span.peak and position in calibrated and (misfit := span.misfit(calibrated[position])):
            remedy = "Calibrate with data that is scaled like the real input."
            if data.name == "calibration":
                remedy = "A few of its samples are far larger than the rest: leave those out."
            return (
                f"Calibration does not suit this data. Input {position} of a typical sample spans "
                f"{span}, {misfit} the calibrated {calibrated[position]}. {remedy}"
            )
    return None
