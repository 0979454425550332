"""Hold the quantized model against the float model, on the same data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ..case import Case
from ..errors import DelegationSetupError, StageFailure
from ..findings import Accuracy, Findings, LayerLoss, OutputAccuracy
from ..graphs.exported import is_quantized
from ..graphs.run import Program, Run
from ..inputs.example import Inputs
from ..model import JudgedData, ModelUnderTest
from ..numerics.expected import Leaves, fixed_shapes_assumed, measured_nodes, picks_of, worst_sqnr
from ..options import POOR_SQNR
from ..programs import Quantized
from ..stage_errors import errors_blamed_on
from .culprits import Unrounded, every_layer, least_exact, most_harmful
from .parts import parts_of
from .ranges import Span, calibration_problem, calibration_warnings, float_spans
from .tally import Tally, second_looks


def require_float_model(model: ModelUnderTest, case: Case, exported: ExportedProgram) -> None:
    """Refuse what could only be used if the check did the quantizing."""
    if is_quantized(exported):
        for name in (*model.accuracy_arguments, *case.accuracy_limits):
            drop = 'set min_sqnr="off"' if name == "min_sqnr" else "drop it"
            raise DelegationSetupError(
                f"{name} needs the float model to compare with, and this one is already "
                f"quantized. Pass the float model, or {drop}."
            )
    elif not model.recipe.quantize and model.program is None:
        cause = (
            "quantize=False"
            if case.target.traits.has_quantizer
            else "A Backend without a quantizer"
        )
        if model.recipe.lower:
            cause = "A lower that does not quantize"
        for name in model.accuracy_arguments:
            raise DelegationSetupError(f"{cause} leaves {name} unused. Drop one of them.")


def with_accuracy(
    findings: Findings, quantized: Quantized, model: ModelUnderTest, case: Case, root: Path
) -> Findings:
    """Add the accuracy and the warnings about calibration, if they are wanted and not yet there."""
    float_program, program = quantized.float_program, quantized.runnable
    if findings.accuracy or float_program is None or not model.measures_accuracy(case):
        return findings
    try:
        with errors_blamed_on("numerics", root, findings), fixed_shapes_assumed(program):
            calibrated = float_spans(model.calibration_samples())
            data, constants = model.judged_data(), quantized.constant_losses
            accuracy = assess(float_program, program, data, calibrated, constants, root)
            on_example = cache(partial(worst_sqnr, float_program, program, [model.example.leaves]))
            warnings = calibration_warnings(calibrated, model.example, on_example)
    except StageFailure as failure:
        # If lowering has failed too, its error is the more useful one.
        return findings if findings.error else failure.findings
    return replace(findings, accuracy=accuracy).with_warnings(*warnings)


_UNSEEN_VALUES = "Calibration does not suit this data: it never saw values as large as these."


def assess(
    float_program: Program,
    program: Program,
    data: JudgedData,
    calibrated: Mapping[int, Span],
    constants: Sequence[LayerLoss],
    root: Path,
) -> Accuracy:
    """The accuracy of each output, and the layers at which the worst one loses the most."""
    accuracy, outputs = measure(float_program, partial(_measured_values, program), data)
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


def accuracy_of_program(
    float_program: Program, first_call: Callable[[Leaves], list[Any]], model: ModelUnderTest
) -> Accuracy:
    """That of a finished program, which shows no layers, and no scores behind an argmax."""

    def measured_values(leaves: Leaves) -> list[Any]:
        outputs = first_call(leaves)
        pairs = zip(outputs, float_program.outputs, strict=True)
        return [outputs[0], *(None if picks_of(node) else value for value, node in pairs)]

    return measure(float_program, measured_values, model.judged_data())[0]


def _measured_values(program: Program, leaves: Leaves) -> list[Any]:
    """The first output, for its top class, and then the values by which each is measured."""
    return program.values_of(leaves, [program.outputs[0], *measured_nodes(program)])


_SHUFFLES = 4


def measure(
    float_program: Program, rounded_values: Callable[[Leaves], list[Any]], data: JudgedData
) -> tuple[Accuracy, dict[OutputAccuracy, Tally]]:
    """Run both models on the data. Each sample starts from the model's initial state."""
    tallies = list(_tallies(float_program))
    samples = 0
    agreeing: list[float] = []
    for number, (sample, rows) in enumerate(data.with_real_rows()):
        exact_first, *exact = _measured_values(float_program, sample.leaves)
        rounded_first, *rounded = rounded_values(sample.leaves)
        _add_masks(tallies, float_program, sample, exact)
        batch = sample.batch_size or 1
        samples += rows
        for tally in tallies:
            # The size of an output such as that of `nonzero` can change with its values.
            if exact[tally.output].shape == getattr(rounded[tally.output], "shape", None):
                tally.add(number, exact[tally.output], rounded[tally.output], batch, rows)
        agreeing += _agreement(exact_first, rounded_first, batch)[:rows]
    tallies = [tally for tally in tallies if tally.is_worth_reporting]
    if few := [tally for tally in tallies if tally.has_few_values]:
        typical = _on_like_inputs(float_program, data.sample(0))
        for tally in few:
            tally.note_typical([outputs[tally.output] for outputs in typical])
    spans = float_spans(data.samples).values() if data.name == "example" else ()
    is_constant = {span.width for span in spans} == {0}
    outputs = {tally.result(input_is_constant=is_constant): tally for tally in tallies}
    accuracy = Accuracy(
        data=data.name,
        samples=samples,
        sqnr_db=min((output.sqnr_db for output in outputs), default=None),
        agreement=sum(agreeing) / len(agreeing) if agreeing else None,
        outputs=tuple(outputs),
    )
    return accuracy, outputs


def _tallies(float_program: Program) -> Iterator[Tally]:
    for index, node in enumerate(measured_nodes(float_program)):
        value = getattr(node, "meta", {}).get("val")
        if isinstance(value, Tensor) and value.is_floating_point():
            yield (whole := Tally(index, None, None))
            yield from second_looks(whole, value)
            yield from (Tally(index, name, mask) for name, mask in parts_of(node).items())


def _add_masks(tallies: list[Tally], program: Program, sample: Inputs, outputs: list[Any]) -> None:
    """Find the parts anew in outputs of a new size, which dynamic shapes allow."""
    lacking = [t for t in tallies if t.masks and outputs[t.output].shape not in t.masks]
    if not lacking:
        return
    run = Run(program)
    values = ((node, run.env[node]) for node in run.steps(sample.leaves))
    shapes = {node: value.shape for node, value in values if isinstance(value, Tensor)}
    for index, node in enumerate(measured_nodes(program)):
        own = [tally for tally in lacking if tally.output == index]
        if own and len(masks := parts_of(node, shapes).values()) == len(own):
            for tally, mask in zip(own, masks, strict=True):
                tally.masks[mask.shape] = mask


def _agreement(exact: Any, rounded: Any, batch: int) -> list[float]:
    """For each row, the share of its top classes that are the same."""
    if not isinstance(exact, Tensor) or not exact.numel() or exact.shape != rounded.shape:
        return []
    is_batched = exact.shape[:1] == (batch,)
    if exact.is_floating_point():
        wide = [dim for dim in range(is_batched, exact.ndim) if exact.shape[dim] > 1]
        if not wide:
            return []
        exact, rounded = exact.argmax(wide[0]), rounded.argmax(wide[0])
    same = (exact == rounded).reshape(batch if is_batched else 1, -1)
    return list(same.double().mean(1).tolist())


def _on_like_inputs(float_program: Program, sample: Inputs) -> list[list[Any]]:
    """The outputs when the sample's float values are shuffled."""
    generator = torch.Generator().manual_seed(0)
    samples = (sample.shuffled(generator) for _ in range(_SHUFFLES))
    return [float_program.values_of(each.leaves, measured_nodes(float_program)) for each in samples]
