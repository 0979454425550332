"""Hold the quantized model against the float model, on the same data."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...build.graphs import Quantized, graphs_of, stateless_methods, updates_buffers
from ...build.reference import Leaves, measured_nodes, picks_of, worst_sqnr
from ...core.findings import LATE_STEPS, Accuracy, FedBack, OutputAccuracy
from ...core.warning_codes import CaseWarning
from ...execute.graphs.exported import is_dequantize, is_quantize, short_name
from ...execute.graphs.quantization import Quantization, Span
from ...execute.graphs.runnable import Execution, GraphRunner, RunnableGraph
from ...execute.runner import Runner
from ...model.data import interleaved
from ...model.example import Inputs
from ...model.model import JudgedData, Method, Model
from ...model.state import is_same, with_values
from .causes import calibration_problem, calibration_warnings, float_spans
from .limits import judged_sqnr
from .meter import SqnrMeter, alternative_meters, parts_of
from .sensitivity import Sensitivity, every_layer, most_harmful
from .unrounded import Unrounded


@dataclass(frozen=True)
class JudgedMethod:
    """One method, its data, and what it computes from each sample once it is quantized."""

    quantized: Quantized
    data: JudgedData
    rounded: Iterable[list[Any]]
    # The outputs that are the next values of buffers, by position.
    buffers: Mapping[int, str] = field(default_factory=dict)

    def measured(self, method: str | None) -> tuple[Accuracy, dict[OutputAccuracy, SqnrMeter]]:
        reference = self.quantized.reference or self.quantized.graph
        accuracy, meters = measure(reference, self.rounded, self.data)
        meters = {replace(o, buffer=self.buffers.get(o.output)): t for o, t in meters.items()}
        return replace(accuracy, outputs=tuple(meters), method=method), meters


def runs_in_order(quantized: Mapping[str, Quantized], model: Model) -> bool:
    """Otherwise each sample starts from the model's initial state."""
    methods = model.methods.values()
    has_buffers = model.has_named_methods and updates_buffers(quantized)
    # One example is no stream. A quick trial of a quantizer does not follow buffers.
    is_streamed = any(m.has_data and quantized[m.name].graph.state for m in methods)
    return has_buffers or is_streamed or any(method.state for method in methods)


def judged_methods(
    quantized: Mapping[str, Quantized],
    model: Model,
    state: Sequence[FedBack] = (),
    program: Runner | None = None,
) -> dict[str, JudgedMethod]:
    """With `program`, that runs in the place of the quantized graphs."""
    exact = {name: each.reference or each.graph for name, each in quantized.items()}
    runner: Runner = GraphRunner(graphs_of(quantized), model.buffer_names, outputs_of=_judged_nodes)
    if program:
        runner = _WithoutScores(program, exact)
    if not runs_in_order(quantized, model):
        data = {name: method.judged_data() for name, method in model.methods.items()}
        return {
            name: JudgedMethod(q, data[name], _first_calls(runner, name, data[name], q.as_exported))
            for name, q in quantized.items()
        }
    runs = roll_out(model, GraphRunner(exact, model.buffer_names), runner, state)
    stateless = stateless_methods(quantized, model)
    return {
        name: JudgedMethod(
            stateless[name].quantized, run.data, run.rounded, stateless[name].updated
        )
        if stateless
        else JudgedMethod(quantized[name], run.data, run.rounded)
        for name, run in runs.items()
    }


def _judged_nodes(graph: RunnableGraph) -> list[Any]:
    """The first output, for its top class, and then the values by which each is measured."""
    return [*graph.outputs[:1], *measured_nodes(graph)]


class _WithoutScores(Runner):
    """A program's outputs in the form of `_judged_nodes`. It shows no scores behind an argmax."""

    def __init__(self, program: Runner, graphs: Mapping[str, RunnableGraph]) -> None:
        self._program, self._graphs = program, graphs

    def reset(self) -> None:
        self._program.reset()

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        outputs = self._program.run(method, inputs)
        pairs = zip(outputs, self._graphs[method].outputs, strict=True)
        return [*outputs[:1], *(None if picks_of(node) else value for value, node in pairs)]


def _first_calls(
    runner: Runner, method: str, data: JudgedData, graph: RunnableGraph
) -> Iterator[list[Any]]:
    for sample in data.samples:
        if graph.state:
            runner.reset()
        yield runner.run(method, sample.leaves)


def with_causes(
    subject: JudgedMethod, method: Method, root: Path
) -> tuple[Accuracy, list[CaseWarning], Callable[[], Accuracy]]:
    """The accuracy, the warnings about calibration, and what adds the layers that lose the most."""
    quantized = subject.quantized
    accuracy, outputs = subject.measured(method.label)
    warnings, calibrated = list[CaseWarning](), {}
    if quantized.float_graph is None:
        accuracy = as_of_converted(accuracy, quantized.graph, method)
    else:
        calibrated = float_spans(method.calibration_samples())
        buffers = subject.data.sample(0).leaves[len(method.example.leaves) :]
        programs = quantized.float_graph, quantized.graph
        on_example = cache(partial(worst_sqnr, *programs, [(*method.example.leaves, *buffers)]))
        warnings += calibration_warnings(calibrated, method.example, on_example, method.state or ())

    def blamed() -> Accuracy:
        if not outputs:
            return accuracy
        meter, number = _output_to_blame(outputs, accuracy.samples)
        return _with_layers(accuracy, quantized, meter, number, subject.data, calibrated, root)

    return accuracy, warnings, blamed


def _output_to_blame(
    outputs: Mapping[OutputAccuracy, SqnrMeter], samples: int
) -> tuple[SqnrMeter, int]:
    """The output and the call on which layers are blamed: a typical one, or a typical outlier."""

    def least_sqnr(output: OutputAccuracy) -> float:
        return judged_sqnr(output, samples, output.sqnr_db)

    worst = min(outputs, key=lambda o: (o.proves_little, least_sqnr(o), o.part is None))
    meter = outputs[worst]
    if least_sqnr(worst) == worst.sqnr_db:
        return meter, meter.median()[1]
    outliers = meter.outliers()
    return meter, outliers[len(outliers) // 2][1].sample


# An example that fills less than this share of an input's range is taken for a placeholder.
_PLACEHOLDER_SHARE = 1 / 8


def as_of_converted(accuracy: Accuracy, graph: RunnableGraph, method: Method) -> Accuracy:
    """The check does not calibrate such a model, so its example need not be like real data."""
    pairs = zip(method.example.leaves, map(Quantization.of_input, graph.inputs), strict=False)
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
    meter: SqnrMeter,
    number: int,
    data: JudgedData,
    calibrated: Mapping[int, Span],
    root: Path,
) -> Accuracy:
    """Add the layers that do the most harm to the output of `meter`, in the call `number`."""

    def run_on(sample: Inputs) -> Unrounded:
        return Unrounded(quantized.graph, sample.leaves, meter.output, quantized.originals)

    typical = data.sample(number)
    run = run_on(typical)
    count = min(_MOST_SAMPLES, _ENOUGH_VALUES // (meter.select(run.output).numel() or 1))
    others = (sample for n, sample in enumerate(data.samples) if n != number)
    harms = Sensitivity(
        [run, *map(run_on, islice(others, max(0, count - 1)))], meter.select
    ).of_each()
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
    float_graph: RunnableGraph, rounded_values: Iterable[list[Any]], data: JudgedData
) -> tuple[Accuracy, dict[OutputAccuracy, SqnrMeter]]:
    """Run the float model on the data, and hold the values for each sample against it."""
    meters = list(_meters(float_graph))
    samples = 0
    agreeing: list[float] = []
    nodes = _judged_nodes(float_graph)
    exact_values = (float_graph.values_of(sample.leaves, nodes) for sample in data.samples)
    calls = zip(data.with_real_rows(), exact_values, rounded_values, strict=True)
    for number, ((sample, rows), (exact_first, *exact), (rounded_first, *rounded)) in enumerate(
        calls
    ):
        _add_masks(meters, float_graph, sample, exact)
        batch, first = sample.batch_size or 1, data.first_row(number, samples)
        samples += rows
        for meter in meters:
            # The size of an output such as that of `nonzero` can change with its values.
            if exact[meter.output].shape == getattr(rounded[meter.output], "shape", None):
                pair = exact[meter.output], rounded[meter.output]
                meter.add(number, *pair, batch, range(first, first + rows))
        agreeing += _agreement(exact_first, rounded_first, batch)[:rows]
    meters += [meter.of_samples(data.late, LATE_STEPS) for meter in meters if meter.is_whole]
    meters = [meter for meter in meters if meter.is_worth_reporting]
    if few := [meter for meter in meters if meter.has_few_values]:
        typical = _on_like_inputs(float_graph, data.sample(0))
        for meter in few:
            meter.note_typical([outputs[meter.output] for outputs in typical])
    spans = float_spans(data.samples).values() if data.name == "example" else ()
    is_constant = {span.width for span in spans} == {0}
    outputs = {meter.result(input_is_constant=is_constant): meter for meter in meters}
    accuracy = Accuracy(
        data=data.name,
        samples=samples,
        sqnr_db=min((output.sqnr_db for output in outputs), default=None),
        agreement=sum(agreeing) / len(agreeing) if agreeing else None,
        has_classes=any(map(_gives_classes, float_graph.outputs[:1])),
        outputs=tuple(outputs),
    )
    return accuracy, outputs


def _meters(float_graph: RunnableGraph) -> Iterator[SqnrMeter]:
    for index, node in enumerate(measured_nodes(float_graph)):
        value = getattr(node, "meta", {}).get("val")
        if isinstance(value, Tensor) and value.is_floating_point():
            yield (whole := SqnrMeter(index, None, None))
            yield from alternative_meters(whole, value)
            yield from (SqnrMeter(index, name, mask) for name, mask in parts_of(node).items())


def _add_masks(
    meters: list[SqnrMeter], graph: RunnableGraph, sample: Inputs, outputs: list[Any]
) -> None:
    """Find the parts anew in outputs of a new size, which dynamic shapes allow."""
    lacking = [t for t in meters if t.masks and outputs[t.output].shape not in t.masks]
    if not lacking:
        return
    run = Execution(graph)
    values = ((node, run.env[node]) for node in run.steps(sample.leaves))
    shapes = {node: value.shape for node, value in values if isinstance(value, Tensor)}
    for index, node in enumerate(measured_nodes(graph)):
        own = [meter for meter in lacking if meter.output == index]
        if own and len(masks := parts_of(node, shapes).values()) == len(own):
            for meter, mask in zip(own, masks, strict=True):
                meter.masks[mask.shape] = mask


def _gives_classes(output: Any) -> bool:
    while is_quantize(output) or is_dequantize(output):
        output = output.args[0]
    return bool(picks_of(output)) or short_name(output).lstrip("_") in ("softmax", "log_softmax")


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


def _on_like_inputs(float_graph: RunnableGraph, sample: Inputs) -> list[list[Any]]:
    """The outputs when the sample's float values are shuffled."""
    generator = torch.Generator().manual_seed(0)
    samples = (sample.shuffled(generator) for _ in range(_SHUFFLES))
    return [float_graph.values_of(each.leaves, measured_nodes(float_graph)) for each in samples]


# Run a model with state as the firmware would: each call gets what the calls before it left.
# The float model and the quantized one each keep their own state, so errors can add up.


# Calibration data only stands in for evaluation data, so its first calls are enough.
_MOST_CALIBRATION_CALLS = 128
# A shorter run has no late steps. They are the last quarter of the longest.
_LEAST_RUN = 8
_LATE_FROM = 3 / 4


@dataclass(frozen=True)
class Rollout:
    """One method's calls. Its buffers come after its own inputs, and after its own outputs."""

    # The samples have the float model's state.
    data: JudgedData
    # For each, the quantized model's first output, and the values by which each is measured.
    rounded: list[list[Any]]


def roll_out(
    model: Model, floats: GraphRunner, rounded: Runner, state: Sequence[FedBack]
) -> dict[str, Rollout]:
    """`rounded` returns what a `Rollout` holds, less the buffers."""
    methods = model.methods
    data = {name: each.judged_in_order() for name, each in methods.items()}
    calls = interleaved({name: each.samples for name, each in data.items()})
    if all(each.name != "evaluation" for each in data.values()):
        calls = islice(calls, _MOST_CALIBRATION_CALLS * len(methods))
    rounded.reset()
    loops = {name: _Loop(each, state) for name, each in methods.items()}
    samples: dict[str, list[Inputs]] = {name: [] for name in methods}
    values: dict[str, list[list[Any]]] = {name: [] for name in methods}
    for name, sample in calls:
        for_float, for_rounded = loops[name].inputs(sample)
        before = floats.buffers
        try:
            outputs = floats.run(name, for_float)
        except (IndexError, RuntimeError):
            if not floats.buffers:
                raise
            # A state can be full, as a cache of keys and values is after its last position.
            floats.reset()
            rounded.reset()
            before = floats.buffers
            outputs = floats.run(name, for_float)
        used = [before[buffer] for buffer in floats.used_by(name)]
        samples[name].append(replace(sample, leaves=(*for_float, *used)))
        found = rounded.run(name, for_rounded)
        loops[name].note(outputs, found[1:])
        # A `.pte` does not show its buffers, which then are None.
        found += map((rounded.trace.buffers_after or {}).get, floats.updated_by(name))
        values[name].append(found)
    return {
        name: Rollout(
            replace(data[name], samples=samples[name], late=loops[name].late(bool(floats.buffers))),
            values[name],
        )
        for name in methods
    }


class _Loop:
    """The state that is fed back to one method, of the float model and of the quantized one."""

    def __init__(self, method: Method, state: Sequence[FedBack]) -> None:
        self._pairs = method.state or {}
        self._may_restart = method.state_is_inferred
        self._copies = {each.input: each for each in state if each.method == method.label}
        self._exact: dict[int, Tensor] = {}
        self._rounded: dict[int, Tensor] = {}
        # For each call, how many calls came before it in its run.
        self._steps: list[int] = []

    def inputs(self, sample: Inputs) -> tuple[Leaves, Leaves]:
        # Data that brings its own state shows where a new recording begins.
        goes_on = (is_same(value, sample.leaves[n]) for n, value in self._exact.items())
        if not self._steps or (self._may_restart and not all(goes_on)):
            self._exact, self._rounded = {}, {}
            self._steps.append(0)
        else:
            self._steps.append(self._steps[-1] + 1)
        return with_values(sample, self._exact).leaves, with_values(sample, self._rounded).leaves

    def note(self, exact: Sequence[Any], rounded: Sequence[Any]) -> None:
        for given, returned in self._pairs.items():
            # The two models get the same token, or one near tie would end the comparison.
            self._exact[given] = self._rounded[given] = exact[returned]
            if exact[returned].is_floating_point():
                self._rounded[given] = _copied(rounded[returned], self._copies.get(given))

    def late(self, has_buffers: bool) -> frozenset[int]:
        longest = max(self._steps, default=0) + 1
        if longest < _LEAST_RUN or not (self._pairs or has_buffers):
            return frozenset()
        return frozenset(n for n, step in enumerate(self._steps) if step >= longest * _LATE_FROM)


def _copied(value: Tensor, state: FedBack | None) -> Tensor:
    """What the bytes of an output mean as an input."""
    if not (state and state.takes and state.returns and state.takes.scale and state.returns.scale):
        return value
    integers = (value / state.returns.scale).round() + (state.returns.zero_point or 0)
    return (integers - (state.takes.zero_point or 0)) * state.takes.scale
