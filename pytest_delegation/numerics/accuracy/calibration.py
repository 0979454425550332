"""Hold the ranges of the calibration data against those of other inputs."""

from collections.abc import Callable, Mapping

from ...inputs.example import Inputs
from ...inputs.ranges import Span, float_spans
from ...records.policy import POOR_SQNR
from .data import JudgedData


def calibration_warnings(
    calibrated: Mapping[int, Span], example: Inputs, example_sqnr: Callable[[], float | None]
) -> list[str]:
    """They fail nothing, because an example input is often a placeholder."""
    warnings = []
    for position, span in float_spans([example]).items():
        theirs = calibrated[position]
        if not theirs.width:
            warnings.append(
                f"Input {position} is {theirs.low + 0.0:g} throughout calibration, so its range is "
                "unknown and this pass proves little. Calibrate with the values that it really "
                "takes; for a recurrent state, those of a rollout."
            )
        if misfit := span.misfit(theirs):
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
        if span.peak and (misfit := span.misfit(calibrated[position])):
            remedy = "Calibrate with data that is scaled like the real input."
            if data.name == "calibration":
                remedy = "A few of its samples are far larger than the rest: leave those out."
            return (
                f"Calibration does not suit this data. Input {position} of a typical sample spans "
                f"{span}, {misfit} the calibrated {calibrated[position]}. {remedy}"
            )
    return None
