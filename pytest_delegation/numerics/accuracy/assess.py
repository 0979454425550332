"""The accuracy of a quantized model, with what its worst output loses the most to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...inputs.ranges import Span
from ...records.policy import POOR_SQNR
from ...records.result import Accuracy, LayerLoss
from ..outputs import measured_nodes
from ..programs import Program
from .calibration import calibration_problem
from .data import JudgedData
from .measure import measure
from .unrounded import Unrounded
from .worst_layers import every_layer, least_exact, most_harmful

_UNSEEN_VALUES = "Calibration does not suit this data: it never saw values as large as these."


def assess(
    float_program: Program,
    program: Program,
    data: JudgedData,
    calibrated: Mapping[int, Span],
    constants: Sequence[LayerLoss],
    root: Path,
) -> Accuracy:
    measured = measure(float_program, program, data)
    is_constant = data.name == "example" and {span.width for span in calibrated.values()} == {0}
    outputs = {tally.result(input_is_constant=is_constant): tally for tally in measured.tallies}
    accuracy = Accuracy(
        data=data.name,
        samples=measured.samples,
        sqnr_db=min((output.sqnr_db for output in outputs), default=None),
        agreement=measured.agreement,
        outputs=tuple(outputs),
    )
    if not outputs:
        return accuracy
    worst = min(outputs, key=lambda o: (o.proves_little, o.sqnr_db, o.part is None))
    tally = outputs[worst]
    typical = data.sample(tally.median()[1])
    run = Unrounded(program, typical.leaves, worst.output)
    node = measured_nodes(program)[worst.output]
    if worst.sqnr_db >= POOR_SQNR or worst.proves_little:
        culprits = least_exact(run, node, constants, root)
    else:
        exact = float_program.values_of(typical.leaves, measured_nodes(float_program))[worst.output]
        culprits = most_harmful(run, node, exact, tally.select, constants, root)
    problem = None
    # No calibration data mends lopsided operands or channels, or a constant.
    if culprits and culprits[0].kind not in ("lopsided", "constant"):
        problem = calibration_problem(calibrated, data, typical)
        if data.name == "evaluation" and culprits[0].kind == "clipping":
            problem = problem or _UNSEEN_VALUES
    return replace(
        accuracy,
        worst_layers=tuple(culprit.loss for culprit in culprits),
        layers=every_layer(run, root),
        calibration_problem=problem,
    )
