"""Hold the quantized model against the float model, on the same data."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ..case import Case
from ..errors import DelegationSetupError, StageFailure
from ..findings import LATE_STEPS, Accuracy, FedBack, Findings, OutputAccuracy
from ..graphs.exported import is_quantized
from ..graphs.run import Program, Run
from ..inputs.example import Inputs
from ..model import JudgedData, ModelUnderTest
from ..numerics.expected import fixed_shapes_assumed, measured_nodes, worst_sqnr
from ..numerics.quantization import Quantization
from ..programs import Quantized, open_buffers
from ..stage_errors import errors_blamed_on
from ..wording import in_method
from .closed_loop import FileCall, as_measured, roll_out
from .culprits import every_layer, most_harmful
from .harm import Harm
from .limits import judged_sqnr
from .parts import parts_of
from .ranges import Span, calibration_problem, calibration_warnings, float_spans
from .tally import Tally, second_looks
from .unrounded import Unrounded, rounded_layers


def require_measurable(model: ModelUnderTest, case: Case, exported: ExportedProgram) -> None:
    """Refuse what could only be used if there were something to hold the model against."""
    if is_quantized(exported):
        relative = [name for name in case.accuracy_limits if name != "min_metric"]
        if relative and not rounded_layers(Program(exported)):
            drop = 'set min_sqnr="off"' if relative[0] == "min_sqnr" else "drop it"
            raise DelegationSetupError(
                f"{relative[0]} has nothing to compare: this model is already quantized, and none "
                f"of its activations has a fixed scale. Pass the float model, or {drop}."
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
    findings: Findings,
    quantized: Mapping[str, Quantized],
    model: ModelUnderTest,
    case: Case,
    root: Path,
    file: FileCall | None = None,
) -> Findings:
    """Add the accuracy and the warnings about calibration, if they are wanted and not yet there.

    A closed loop is run on `file`, if there is one.
    """
    judged = [name for name, each in quantized.items() if each.reference]
    if findings.accuracy or not judged or not model.measures_accuracy(case):
        return findings
    if findings.unshared_buffers:
        # The program computes something else than the model, whatever its quantization.
        return findings
    found, warnings = {}, []
    programs = (each.runnable for each in quantized.values())
    try:
        with errors_blamed_on("numerics", root, findings), fixed_shapes_assumed(*programs):
            for name, subject in judged_methods(quantized, model, findings.state, file).items():
                if name in judged:
                    each = model.by_method[name]
                    found[name], own = _with_causes(subject, each, root)
                    warnings += in_method(each.method, own)
    except StageFailure as failure:
        # If lowering has failed too, its error is the more useful one.
        return findings if findings.error else failure.findings
    return _with_accuracies(findings, found).with_warnings(*warnings)


def with_accuracy_of_program(
    findings: Findings,
    quantized: Mapping[str, Quantized],
    model: ModelUnderTest,
    file: FileCall,
    reset: Callable[[], None],
) -> Findings:
    """That of a finished program, which shows no layers, and no scores behind an argmax."""

    def first_calls(method: str, subject: JudgedMethod) -> Iterator[list[Any]]:
        for sample in subject.data.samples:
            if subject.quantized.as_exported.state:
                reset()
            yield as_measured(file(method, sample.leaves), subject.quantized.as_exported)

    found = {}
    for name, subject in judged_methods(quantized, model, findings.state, file, reset).items():
        each = model.by_method[name]
        if not runs_in_order(quantized, model):
            subject = replace(subject, rounded=first_calls(name, subject))
        found[name] = subject.measured(each.method)[0]
        if subject.quantized.unrounded:
            found[name] = as_of_converted(found[name], subject.quantized.runnable, each)
    return _with_accuracies(findings, found)


def _with_accuracies(findings: Findings, by_method: Mapping[str, Accuracy]) -> Findings:
    for name, accuracy in by_method.items():
        findings = findings.with_method(name, accuracy=accuracy)

    def least_sqnr(accuracy: Accuracy) -> float:
        return min((o.sqnr_db for o in accuracy.outputs if not o.proves_little), default=math.inf)

    return replace(findings, accuracy=min(by_method.values(), key=least_sqnr))


@dataclass(frozen=True)
class JudgedMethod:
    """One method, its data, and what it computes from each sample once it is quantized."""

    quantized: Quantized
    data: JudgedData
    rounded: Iterable[list[Any]]
    # The outputs that are the next values of buffers, by position.
    buffers: Mapping[int, str] = field(default_factory=dict)

    def measured(self, method: str | None) -> tuple[Accuracy, dict[OutputAccuracy, Tally]]:
        reference = self.quantized.reference or self.quantized.runnable
        accuracy, tallies = measure(reference, self.rounded, self.data)
        tallies = {replace(o, buffer=self.buffers.get(o.output)): t for o, t in tallies.items()}
        return replace(accuracy, outputs=tuple(tallies), method=method), tallies


def runs_in_order(quantized: Mapping[str, Quantized], model: ModelUnderTest) -> bool:
    """Otherwise each sample starts from the model's initial state."""
    has_buffers = bool(model.methods) and any(each.as_exported.state for each in quantized.values())
    # One example is no stream. A quick trial of a quantizer does not follow buffers.
    has_data = model.calibration is not None or model.evaluation is not None
    is_streamed = has_data and any(each.runnable.state for each in quantized.values())
    return has_buffers or is_streamed or any(each.state for each in model.by_method.values())


def judged_methods(
    quantized: Mapping[str, Quantized],
    model: ModelUnderTest,
    state: Sequence[FedBack] = (),
    file: FileCall | None = None,
    reset_file: Callable[[], None] = lambda: None,
) -> dict[str, JudgedMethod]:
    if not runs_in_order(quantized, model):
        data = {name: each.judged_data() for name, each in model.by_method.items()}
        return {
            n: JudgedMethod(q, data[n], _first_calls(q.runnable, data[n]))
            for n, q in quantized.items()
        }
    exact = {name: each.reference or each.runnable for name, each in quantized.items()}
    rounded = {name: each.runnable for name, each in quantized.items()}
    runs = roll_out(model, exact, rounded, state, file, reset_file)
    opened = open_buffers(quantized, model)
    return {
        name: JudgedMethod(opened[name].quantized, run.data, run.rounded, opened[name].updated)
        if opened
        else JudgedMethod(quantized[name], run.data, run.rounded)
        for name, run in runs.items()
    }


def _first_calls(program: Program, data: JudgedData) -> Iterator[list[Any]]:
    """The first output, for its top class, and then the values by which each is measured."""
    nodes = [program.outputs[0], *measured_nodes(program)]
    return (program.values_of(sample.leaves, nodes) for sample in data.samples)


def _with_causes(
    subject: JudgedMethod, model: ModelUnderTest, root: Path
) -> tuple[Accuracy, list[str]]:
    """The accuracy with the layers that lose the most, and the warnings about calibration."""
    quantized = subject.quantized
    accuracy, outputs = subject.measured(model.method)
    warnings, calibrated = [], {}
    if quantized.float_program is None:
        accuracy = as_of_converted(accuracy, quantized.runnable, model)
    else:
        calibrated = float_spans(model.calibration_samples())
        buffers = subject.data.sample(0).leaves[len(model.example.leaves) :]
        programs = quantized.float_program, quantized.runnable
        on_example = cache(partial(worst_sqnr, *programs, [(*model.example.leaves, *buffers)]))
        warnings = calibration_warnings(calibrated, model.example, on_example, model.state or ())
    if outputs:
        tally, number = _most_telling(outputs, accuracy.samples)
        accuracy = _with_layers(accuracy, quantized, tally, number, subject.data, calibrated, root)
    return accuracy, warnings


def _most_telling(outputs: Mapping[OutputAccuracy, Tally], samples: int) -> tuple[Tally, int]:
    """The output and the call on which layers are blamed: a typical one, or a typical outlier."""

    def least_sqnr(output: OutputAccuracy) -> float:
        return judged_sqnr(output, samples, output.sqnr_db)

    worst = min(outputs, key=lambda o: (o.proves_little, least_sqnr(o), o.part is None))
    tally = outputs[worst]
    if least_sqnr(worst) == worst.sqnr_db:
        return tally, tally.median()[1]
    outliers = tally.outliers()
    return tally, outliers[len(outliers) // 2][1].sample


# An example that fills less than this share of an input's range is taken for a placeholder.
_PLACEHOLDER_SHARE = 1 / 8


def as_of_converted(accuracy: Accuracy, program: Program, model: ModelUnderTest) -> Accuracy:
    """The check does not calibrate such a model, so its example need not be like real data."""
    pairs = zip(model.example.leaves, map(Quantization.of_input, program.inputs), strict=False)
    shares = [Span.of(leaf).width / (q.scale * q.steps) for leaf, q in pairs if q]
    outputs = accuracy.outputs
    if accuracy.data == "example" and max(shares, default=1) < _PLACEHOLDER_SHARE:
        outputs = tuple(replace(output, proves_little=True) for output in outputs)
    return replace(accuracy, against="unrounded", outputs=outputs)


_UNSEEN_VALUES = "Calibration does not suit this data: it never saw values as large as these."
# The error of a few values is a matter of luck, so harm is measured on more samples then.
_ENOUGH_VALUES, _MOST_SAMPLES = 32, 8


def _with_layers(
    accuracy: Accuracy,
    quantized: Quantized,
    tally: Tally,
    number: int,
    data: JudgedData,
    calibrated: Mapping[int, Span],
    root: Path,
) -> Accuracy:
    """Add the layers that do the most harm to the output of `tally`, in the call `number`."""

    def run_on(sample: Inputs) -> Unrounded:
        return Unrounded(quantized.runnable, sample.leaves, tally.output, quantized.originals)

    typical = data.sample(number)
    run = run_on(typical)
    count = min(_MOST_SAMPLES, _ENOUGH_VALUES // (tally.select(run.output).numel() or 1))
    others = (sample for n, sample in enumerate(data.samples) if n != number)
    harms = Harm([run, *map(run_on, islice(others, max(0, count - 1)))], tally.select).of_each()
    culprits = most_harmful(harms, run, root)
    problem = None
    # No calibration data mends lopsided operands or channels, or a constant.
    if calibrated and culprits and culprits[0].kind not in ("lopsided", "constant"):
        problem = calibration_problem(calibrated, data, typical)
        if data.name == "evaluation" and culprits[0].kind == "clipping":
            problem = problem or _UNSEEN_VALUES
    return replace(
        accuracy,
        worst_layers=tuple(culprit.loss for culprit in culprits),
        layers=every_layer(harms, run, root),
        calibration_problem=problem,
    )


_SHUFFLES = 4


def measure(
    float_program: Program, rounded_values: Iterable[list[Any]], data: JudgedData
) -> tuple[Accuracy, dict[OutputAccuracy, Tally]]:
    """Run the float model on the data, and hold the values for each sample against it."""
    tallies = list(_tallies(float_program))
    samples = 0
    agreeing: list[float] = []
    calls = zip(
        data.with_real_rows(), _first_calls(float_program, data), rounded_values, strict=True
    )
    for number, ((sample, rows), (exact_first, *exact), (rounded_first, *rounded)) in enumerate(
        calls
    ):
        _add_masks(tallies, float_program, sample, exact)
        batch, first = sample.batch_size or 1, data.first_row(number, samples)
        samples += rows
        for tally in tallies:
            # The size of an output such as that of `nonzero` can change with its values.
            if exact[tally.output].shape == getattr(rounded[tally.output], "shape", None):
                pair = exact[tally.output], rounded[tally.output]
                tally.add(number, *pair, batch, range(first, first + rows))
        agreeing += _agreement(exact_first, rounded_first, batch)[:rows]
    tallies += [tally.of_samples(data.late, LATE_STEPS) for tally in tallies if tally.is_whole]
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
