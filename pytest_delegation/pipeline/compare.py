"""The compare stage: what to expect of the lowered program, and whether it computes that."""

import io
from dataclasses import replace

import numpy as np

from ..case import Case
from ..errors import StageFailure, ToolError
from ..findings import Findings, Measurement
from ..graphs.run import Program
from ..inputs.dynamic import at_extreme_sizes
from ..inputs.example import Inputs
from ..model import ModelUnderTest
from ..numerics.compare import compare_output
from ..numerics.expected import Expected, expected_of, fixed_shapes_assumed
from ..numerics.layers.faults import compare_layers
from ..numerics.tolerance import first_fault
from ..programs import Quantized
from ..session import Session
from ..stage_errors import errors_blamed_on
from .files import StageFiles
from .run import Outputs


def expected_outputs(
    quantized: Quantized, model: ModelUnderTest, case: Case, session: Session
) -> Expected:
    """Run the PyTorch models. Their failure is held back, since one of lowering says more."""
    if case.options.numerics == "off":
        return Expected()
    program = quantized.runnable
    try:
        with errors_blamed_on("numerics", session.root), fixed_shapes_assumed(program):
            resized = _extreme_samples(model, program)
            is_slow = case.options.numerics == "fvp"
            return expected_of(
                quantized.float_program, program, model.compared_samples(), resized, slow=is_slow
            )
    except StageFailure as failure:
        return Expected(failure=failure.error)


def compare(
    outputs: Outputs,
    quantized: Quantized,
    expected: Expected,
    case: Case,
    session: Session,
    files: StageFiles,
) -> Findings:
    if outputs.calls is None:
        return outputs.findings
    calls = list(zip(expected.samples, outputs.calls, strict=True))
    program, root = quantized.runnable, session.root
    with errors_blamed_on("numerics", root, outputs.findings), fixed_shapes_assumed(program):
        measured = tuple(
            compare_output(expectation, call.outputs[index], index, sample.name)
            for sample, call in calls
            for index, expectation in sample.expected.items()
        )
        layers, right_values = compare_layers(program, calls, root)
    if fault := first_fault(layers, case.options.tolerance):
        np.save(saved := io.BytesIO(), right_values[fault])
        files.keep({"expected_layer.npy": saved.getvalue()})
    runner = "fvp" if case.options.numerics == "fvp" else case.target.traits.host_runner
    measurement = Measurement(runner, expected.sqnr_db, measured, layers)
    return replace(outputs.findings, measurement=measurement).with_warnings(*expected.warnings)


def _extreme_samples(model: ModelUnderTest, program: Program) -> dict[str, Inputs]:
    """Export does not try the ends of a range, so the model itself may refuse them."""
    samples = at_extreme_sizes(model.example, model.dynamic_dims, program.size_ranges)
    for name, sample in samples.items():
        try:
            program.values_of(sample.leaves, ())
        except (RuntimeError, IndexError) as error:
            raise ToolError(
                f"The model itself fails on {name}. Narrow the min and max of its Dim.\n"
                f"{str(error).splitlines()[0]}",
                transient=False,
            ) from None
    return samples
