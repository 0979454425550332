"""Hold the quantized model's accuracy against its limits."""

import math
from collections.abc import Mapping, Sequence

from ...core.errors import DelegationSetupError
from ...core.findings import Accuracy, Outlier, OutputAccuracy, Shortfall
from ...core.options import DEFAULT_MIN_SQNR, POOR_SQNR
from ...core.result import Result
from ...core.warning_codes import CaseWarning, WarningCode

# Scores are floats, so a drop that equals its limit can come out a hair above it.
_METRIC_DECIMALS = 9
_FLOAT32_ERROR = 2**-23


# A sample is far below a limit if it is this many dB below, or ruined.
_FAR_DB = 10.0
# This share of the samples may be so.
_MOST_OUTLIERS = 1 / 20


def far_below(limit: float) -> float:
    """The SQNR under which a sample is far below `limit`: 10 dB for 20, and 1.5 dB for 3."""
    return max(limit - _FAR_DB, min(limit / 2, DEFAULT_MIN_SQNR, limit))


def outliers_of(output: OutputAccuracy, limit: float) -> list[Outlier]:
    return [each for each in output.outliers if each.sqnr_db < far_below(limit)]


def judged_sqnr(output: OutputAccuracy, samples: int, limit: float) -> float:
    """The median. If that hides too many outliers, the worst sample beyond those allowed."""
    outliers, allowed = outliers_of(output, limit), int(samples * _MOST_OUTLIERS)
    is_hidden = output.sqnr_db >= limit and len(outliers) > allowed
    return outliers[allowed].sqnr_db if is_hidden else output.sqnr_db


def shortfalls(accuracy: Accuracy, limits: Mapping[str, float]) -> tuple[Shortfall, ...]:
    least = limits.get("min_sqnr", DEFAULT_MIN_SQNR)
    # Whoever asks for more than the default has said that the weights and data are real.
    judged = [o for o in accuracy.outputs if least > DEFAULT_MIN_SQNR or not o.proves_little]
    missed = []
    if judged and (worst := min(judged_sqnr(o, accuracy.samples, least) for o in judged)) < least:
        missed.append(Shortfall(name="min_sqnr", limit=least, figure=worst))
    if "min_agreement" in limits and accuracy.agreement is not None:
        limit = limits["min_agreement"]
        if accuracy.agreement < limit:
            missed.append(Shortfall(name="min_agreement", limit=limit, figure=accuracy.agreement))
    if accuracy.metric_float is not None and accuracy.metric_quantized is not None:
        drop = round(accuracy.metric_float - accuracy.metric_quantized, _METRIC_DECIMALS)
        if drop > (limit := limits.get("max_metric_drop", drop)):
            missed.append(Shortfall(name="max_metric_drop", limit=limit, figure=drop))
        # A float32 score of 0.9 lies a hair below the limit 0.9.
        score = accuracy.metric_quantized
        limit = limits.get("min_metric", score)
        if score < limit and not math.isclose(score, limit, rel_tol=_FLOAT32_ERROR):
            missed.append(Shortfall(name="min_metric", limit=limit, figure=score))
    return tuple(missed)


def poor_accuracy_warnings(accuracy: Accuracy, limits: Mapping[str, float]) -> list[CaseWarning]:
    """Warn of outputs that pass with a poor SQNR, unless the user has said how much is enough."""
    if limits.get("min_sqnr", DEFAULT_MIN_SQNR) != DEFAULT_MIN_SQNR:
        return []
    poor = [output for output in accuracy.outputs if output.sqnr_db < POOR_SQNR]
    warnings = []
    if unjudged := [output for output in poor if output.proves_little]:
        faint = "constant" if accuracy.against == "float" else "too small for its range"
        text = (
            f"{_worst(unjudged, accuracy)} It is not judged, because the {accuracy.against} output "
            f"has itself vanished or the input is {faint}, so a pass proves little. Use trained "
            "weights and real data."
        )
        warnings.append(WarningCode.OUTPUT_NOT_JUDGED.saying(text))
    judged = [output for output in poor if not output.proves_little]
    if judged and all(output.sqnr_db >= DEFAULT_MIN_SQNR for output in judged):
        causes = [accuracy.calibration_problem]
        for layer in accuracy.worst_layers[:1]:
            causes += [f"The most is lost at {layer.title}.", layer.cause]
        advice = "Set min_sqnr to say how much is enough."
        text = " ".join(filter(None, (_worst(judged, accuracy), *causes, advice)))
        warnings.append(WarningCode.POOR_SQNR.saying(text))
    return warnings


def _worst(outputs: list[OutputAccuracy], accuracy: Accuracy) -> str:
    worst = min(outputs, key=lambda output: output.sqnr_db)
    figure = f"SQNR is only {worst.sqnr_db:g} dB (quantized against {accuracy.against})"
    return f"{worst.name.capitalize()}: {figure}."


def require_measured(accuracies: Sequence[Accuracy], limits: Mapping[str, float]) -> None:
    if "min_agreement" in limits and all(each.agreement is None for each in accuracies):
        raise DelegationSetupError(
            "min_agreement needs a first output with class scores or class numbers, and this "
            "model has none. Use min_sqnr, or metric with max_metric_drop."
        )
    has_floats = any(each.outputs for each in accuracies)
    if limits.get("min_sqnr", DEFAULT_MIN_SQNR) > DEFAULT_MIN_SQNR and not has_floats:
        raise DelegationSetupError(
            'min_sqnr needs a float output, and this model has none. Set min_sqnr="off", and use '
            "min_agreement, or metric with max_metric_drop."
        )


def is_poor_anyway(result: Result) -> bool:
    """Whether only `min_metric` is missed, and by the model without rounding too."""
    score = result.accuracy.metric_float if result.accuracy else None
    if score is None or not result.shortfalls:
        return False
    return all(each.name == "min_metric" and score < each.limit for each in result.shortfalls)
