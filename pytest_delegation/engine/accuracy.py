"""The stage that holds the quantized model against the float model."""

from functools import cache, partial
from pathlib import Path

from torch.export import ExportedProgram

from ..graphs.exported import is_quantized
from ..inputs.ranges import float_spans
from ..numerics.accuracy.assess import assess
from ..numerics.accuracy.calibration import calibration_warnings
from ..numerics.reference import worst_sqnr
from ..records.errors import DelegationSetupError
from ..records.result import Accuracy
from .case import Case
from .model import ModelUnderTest
from .quantize import Quantized


def measures_accuracy(model: ModelUnderTest, case: Case) -> bool:
    return case.numerics != "off" or bool(case.accuracy_limits or _arguments(model))


def require_float_model(model: ModelUnderTest, case: Case, exported: ExportedProgram) -> None:
    """Refuse what could only be used if the check did the quantizing."""
    if is_quantized(exported):
        for name in (*_arguments(model), *case.accuracy_limits):
            drop = 'set min_sqnr="off"' if name == "min_sqnr" else "drop it"
            raise DelegationSetupError(
                f"{name} needs the float model to compare with, and this one is already "
                f"quantized. Pass the float model, or {drop}."
            )
    elif not model.recipe.quantize:
        cause = "quantize=False" if case.target.has_quantizer else "A Backend without a quantizer"
        if model.recipe.lower:
            cause = "A lower that does not quantize"
        for name in _arguments(model):
            raise DelegationSetupError(f"{cause} leaves {name} unused. Drop one of them.")


def _arguments(model: ModelUnderTest) -> list[str]:
    given = {"evaluation": model.evaluation, "metric": model.metric}
    return [name for name, value in given.items() if value is not None]


def measure_accuracy(
    model: ModelUnderTest, quantized: Quantized, root: Path
) -> tuple[Accuracy, list[str]]:
    """The figures, and warnings about the calibration data."""
    float_program, program = quantized.float_program, quantized.program
    calibrated = float_spans(model.calibration_samples())
    constants = quantized.constant_losses()
    accuracy = assess(float_program, program, model.judged_data(), calibrated, constants, root)
    example_sqnr = cache(partial(worst_sqnr, float_program, program, [model.example.leaves]))
    return accuracy, calibration_warnings(calibrated, model.example, example_sqnr)
