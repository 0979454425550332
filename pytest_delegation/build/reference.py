"""What each output is expected to be, and how far from that the lowered program may land."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..backends.target import Call
from ..core.errors import ToolError
from ..core.warning_codes import CaseWarning, WarningCode
from ..core.wording import of_method
from ..execute.compare import Tolerance, agree, decibels, energy
from ..execute.graphs.exported import called_op, named_arguments, traced_shape
from ..execute.graphs.quantization import Quantization, layers_of
from ..execute.graphs.runnable import Execution, GraphRunner, RunnableGraph
from ..execute.runner import Buffers
from ..model.example import Inputs, at_extreme_sizes
from ..model.model import Method, Model
from .case import Case
from .graphs import Quantized, StatelessMethod, graphs_of, stateless_methods
from .stage_errors import errors_blamed_on, method_named

_CAP_SHARE = 1 / 4
_SHARE_WITHOUT_FLOAT_MODEL = 1 / 10
_EIGHT_BIT_STEPS = 255
# A float program's step, as a share of the output's largest magnitude.
_FLOAT_STEP_SHARE = 1e-4


@dataclass(frozen=True)
class Choice:
    """The scores behind an argmax or argmin, signed so that the highest wins."""

    scores: Tensor
    dim: int | None


@dataclass(frozen=True)
class Expectation:
    values: Tensor
    step: float
    limit_steps: float
    capped: bool = False
    elements_may_differ: int = 0
    choice: Choice | None = None


def expect(
    values: Tensor,
    float_values: Tensor | None,
    quantization: Quantization | None,
    *,
    program_is_quantized: bool,
) -> Expectation:
    if quantization:
        step = quantization.scale if values.is_floating_point() else 1.0
        return _in_steps(values, float_values, step, quantization.steps)
    if not values.is_floating_point():
        changed = 0 if float_values is None else int((values != float_values).sum())
        cap = int(values.numel() * _CAP_SHARE)
        return Expectation(values, 1.0, 0.0, elements_may_differ=min(2 * changed, cap))
    finite = values.double().nan_to_num(0.0, 0.0, 0.0)
    if program_is_quantized:
        span = float(finite.max().clamp(min=0) - finite.min().clamp(max=0)) or 1.0
        return _in_steps(values, float_values, span / _EIGHT_BIT_STEPS, _EIGHT_BIT_STEPS)
    share = max(_FLOAT_STEP_SHARE, 10 * torch.finfo(values.dtype).eps)
    return Expectation(values, share * (float(finite.abs().max()) or 1.0), 1.0)


def _in_steps(values: Tensor, float_values: Tensor | None, step: float, steps: int) -> Expectation:
    if float_values is None:
        return Expectation(values, step, 1 + steps * _SHARE_WITHOUT_FLOAT_MODEL)
    error = float((values.double() - float_values.double()).abs().nan_to_num(0.0).max()) / step
    limit, cap = 1 + 2 * error, steps * _CAP_SHARE
    return Expectation(values, step, min(limit, cap), capped=limit > cap)


# The nodes by which a program's outputs are measured.

_SIGNS = {"aten.argmax.default": 1, "aten.argmin.default": -1}
_CASTS = ("aten.to.", "aten._to_copy.", "dim_order_ops._to_dim_order_copy.")


@dataclass(frozen=True)
class Picks:
    """An output that is an argmax or argmin of `scores`."""

    scores: Any
    dim: int | None
    # The score times this is highest for the element that is picked.
    sign: int


def picks_of(output: Any) -> Picks | None:
    # Arm's quantizer adds a cast to int32.
    while called_op(output).startswith(_CASTS):
        output = output.args[0]
    if called_op(output) not in _SIGNS:
        return None
    return Picks(output.args[0], named_arguments(output).get("dim"), _SIGNS[called_op(output)])


def measured_nodes(graph: RunnableGraph) -> list[Any]:
    """The outputs, with an argmax replaced by its scores, since a near tie can fall either way."""
    return [picks.scores if (picks := picks_of(node)) else node for node in graph.outputs]


# Run the PyTorch models: what to expect of the lowered program, and how much that proves.

# The example input and the first calibration sample.
_LEAST_SAMPLES = 2
_LEAST_CALLS_WITH_STATE = 3
# More samples are compared while all their layers together have no more elements than this.
_CHEAP_ELEMENTS = 1_000_000

Leaves = tuple[Any, ...]


@dataclass(frozen=True)
class Sample:
    name: str
    leaves: Leaves
    # By position of the output; those that are no tensors, or empty, are left out.
    expected: dict[int, Expectation]


@dataclass(frozen=True)
class Expected:
    """What to expect of one method."""

    # The program is called on them in this order, which matters if it has state.
    samples: tuple[Sample, ...] = ()
    sqnr_db: float | None = None
    warnings: tuple[CaseWarning, ...] = ()


def expected_of(
    float_graph: RunnableGraph | None,
    graph: RunnableGraph,
    inputs: Mapping[str, Inputs],
    resized: Mapping[str, Inputs],
    *,
    slow: bool = False,
    every_input: bool = False,
) -> Expected:
    """`graph` is the one to be lowered; `float_graph` is what it was quantized from.

    Some of `inputs` are compared, unless `every_input` is, and all of `resized`.
    A `slow` runner gets the fewest samples, and starts anew for each.
    """
    given = {name: sample.leaves for name, sample in inputs.items()}
    run, float_run = Execution(graph), Execution(float_graph) if float_graph else None
    chosen = list(given.items()) if every_input else _chosen(graph, given, slow)
    chosen += [(name, sample.leaves) for name, sample in resized.items()]
    samples = [
        Sample(name, leaves, _expectations(graph, run, float_run, leaves))
        for name, leaves in chosen
    ]
    if not samples[0].expected:
        problem = "The model returns no tensor with elements, so nothing can be compared."
        raise ToolError(problem, transient=False)
    first = list(given.values())[:_LEAST_SAMPLES]
    steps = {index: expected.step for index, expected in samples[0].expected.items()}
    warnings = [
        WarningCode.CONSTANT_OUTPUT.saying(
            f"Output {index} is constant: it hardly depends on the input, so the comparison proves "
            "little. Use trained weights and real calibration data."
        )
        for index in constant_outputs(graph, first, steps)
    ]
    later = 1 if graph.state else _LEAST_SAMPLES
    return Expected(
        samples=(*samples[:later], *(_with_widest_limits(s, samples) for s in samples[later:])),
        sqnr_db=worst_sqnr(float_graph, graph, first) if float_graph else None,
        warnings=tuple(warnings),
    )


def worst_sqnr(
    float_graph: RunnableGraph, graph: RunnableGraph, samples: Sequence[Leaves]
) -> float | None:
    """The worst output's SQNR over all samples. Inputs are not clamped: clipping is real error."""
    signal: dict[int, float] = {}
    noise: dict[int, float] = {}
    for leaves in samples:
        quantized = graph.values_of(leaves, measured_nodes(graph))
        floats = float_graph.values_of(leaves, measured_nodes(float_graph))
        for index, value in enumerate(floats):
            if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
                signal[index] = signal.get(index, 0.0) + energy(value)
                noise[index] = noise.get(index, 0.0) + energy(value - quantized[index])
    return min((round(decibels(signal[index], noise[index]), 1) for index in signal), default=None)


def _chosen(graph: RunnableGraph, given: dict[str, Leaves], slow: bool) -> list[tuple[str, Leaves]]:
    if slow:
        return list(given.items())[: 1 if graph.state else _LEAST_SAMPLES]
    shapes = (traced_shape(node.meta["val"]) for node in layers_of(graph))
    elements = sum(math.prod(shape) for shape in shapes if shape is not None)
    count = min(len(given), max(_LEAST_SAMPLES, _CHEAP_ELEMENTS // (elements or _CHEAP_ELEMENTS)))
    if not graph.state:
        return list(given.items())[:count]
    calls = islice(cycle(given.items()), max(count, _LEAST_CALLS_WITH_STATE))
    return [(f"{name}, in call {n + 1}" if n else name, x) for n, (name, x) in enumerate(calls)]


def _expectations(
    graph: RunnableGraph, run: Execution, float_run: Execution | None, leaves: Leaves
) -> dict[int, Expectation]:
    outputs, nodes = graph.outputs, measured_nodes(graph)
    values = run.values_of(leaves, [*outputs, *nodes])
    floats: list[Any] = [None] * len(nodes)
    if float_run:
        # An input beyond the calibrated range would inflate quantization's error, and the limit.
        ranges = map(Quantization.of_input, graph.inputs)
        clamped = [x.clamp(*q.float_range) if q else x for x, q in zip(leaves, ranges, strict=True)]
        floats = float_run.values_of(clamped, measured_nodes(float_run.graph))
    expected = {}
    for index, (output, node) in enumerate(zip(outputs, nodes, strict=True)):
        value, measured = values[index], values[len(outputs) + index]
        if not isinstance(value, Tensor) or not value.numel():
            continue
        expected[index] = expect(
            measured,
            floats[index],
            Quantization.of(node),
            program_is_quantized=graph.is_quantized,
        )
        if picks := picks_of(output):
            choice = Choice(measured.double() * picks.sign, picks.dim)
            expected[index] = replace(expected[index], values=value, choice=choice)
    return expected


def _with_widest_limits(sample: Sample, samples: Sequence[Sample]) -> Sample:
    """Among many samples, some have a small quantization error by luck, and too tight a limit."""

    def widest(index: int, own: Expectation) -> Expectation:
        alike = [each.expected[index] for each in samples if index in each.expected]
        return replace(
            own,
            limit_steps=max(each.limit_steps for each in alike),
            elements_may_differ=max(each.elements_may_differ for each in alike),
            capped=False,
        )

    return replace(sample, expected={n: widest(n, own) for n, own in sample.expected.items()})


def constant_outputs(
    graph: RunnableGraph, samples: Sequence[Sequence[Any]], steps: Mapping[int, float]
) -> list[int]:
    """The outputs that hardly depend on the input, so that comparing them proves little."""
    generator = torch.Generator().manual_seed(0)

    def varied(leaf: Any, quantization: Quantization | None, noisy: bool) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if not noisy:
            return torch.zeros_like(leaf)
        low, high = quantization.float_range if quantization else (-1.0, 1.0)
        is_float = leaf.is_floating_point()
        return leaf.clone().uniform_(low, high, generator=generator) if is_float else leaf

    nodes = measured_nodes(graph)
    pairs = list(zip(samples[0], map(Quantization.of_input, graph.inputs), strict=True))
    made_up = [[varied(*pair, noisy) for pair in pairs] for noisy in (True, False)]
    first = graph.values_of(samples[0], nodes)
    constant = list(steps)
    for leaves in [*samples[1:], *made_up]:
        if not constant:
            break
        try:
            other = graph.values_of(leaves, nodes)
        except (RuntimeError, IndexError):
            # A made-up input may be invalid for this model, such as a zero divisor.
            continue
        constant = [i for i in constant if _alike(first[i], other[i], steps[i])]
    return constant


def _alike(first: Tensor, other: Tensor, step: float) -> bool:
    return agree(first, other, Tolerance(absolute=1.01 * step if first.is_floating_point() else 0))


# Tensors are compared element by element, which needs dense ones whose shape is fixed.


@contextmanager
def fixed_shapes_assumed(*graphs: RunnableGraph) -> Iterator[None]:
    """Blame a failure on an op such as `nonzero`. Shapes that happen to agree are compared."""
    try:
        yield
    except (RuntimeError, IndexError, ValueError) as error:
        for node in (node for graph in graphs for node in graph.fx.nodes):
            if any(map(_has_no_fixed_shape, tree_leaves(node.meta.get("val")))):
                problem = f"The size of what {called_op(node)} returns depends on the data."
                raise ToolError(
                    f"{problem} Only fixed shapes can be compared.", transient=False
                ) from error
        raise


def _has_no_fixed_shape(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.layout != torch.strided or traced_shape(value) is None


# The calls of all methods.


# Two calls in a row show the state that a method leaves for itself.
_CALLS_IN_A_ROW = 2
_LEAST_ROUNDS = 2


@dataclass(frozen=True)
class Expectations:
    """The calls on which the lowered program is compared, in their order, and what to expect.

    There are no calls if numerics are off.
    """

    calls: tuple[Call, ...] = ()
    by_method: Mapping[str, Expected] = field(default_factory=dict)


def expectations(
    quantized: Mapping[str, Quantized], model: Model, case: Case, root: Path
) -> Expectations:
    """Run the PyTorch models."""
    if case.options.numerics == "off":
        return Expectations()
    if stateless := methods_sharing_buffers(quantized, model):
        with errors_blamed_on("numerics", root):
            calls = _interleaved_calls(model, graphs_of(quantized))
            states = _states_before(calls, GraphRunner(graphs_of(quantized), model.buffer_names))
            return Expectations(calls, expected_from_states(stateless, calls, states))
    expected, is_slow = {}, case.options.numerics == "fvp"
    for name, method in model.methods.items():
        graph, float_graph = quantized[name].graph, quantized[name].float_graph
        with (
            method_named(method.label),
            errors_blamed_on("numerics", root),
            fixed_shapes_assumed(graph),
        ):
            samples, resized = method.compared_samples(), _extreme_samples(method, graph)
            expected[name] = expected_of(float_graph, graph, samples, resized, slow=is_slow)
    samples_in_order = ((name, s) for name, each in expected.items() for s in each.samples)
    return Expectations(tuple(Call(n, s.name, s.leaves) for n, s in samples_in_order), expected)


def methods_sharing_buffers(
    quantized: Mapping[str, Quantized], model: Model
) -> dict[str, StatelessMethod] | None:
    """Methods with buffers are interleaved, and each call is then compared as one without state."""
    return stateless_methods(quantized, model) if model.has_named_methods else None


def _interleaved_calls(model: Model, graphs: Mapping[str, RunnableGraph]) -> tuple[Call, ...]:
    samples = {
        name: method.compared_samples() | _extreme_samples(method, graphs[name])
        for name, method in model.methods.items()
    }
    supply = {name: cycle(each.items()) for name, each in samples.items()}
    rounds = max(
        _LEAST_ROUNDS, *(math.ceil(len(each) / _CALLS_IN_A_ROW) for each in samples.values())
    )
    calls: list[Call] = []
    for method in [*samples] * rounds:
        for name, sample in islice(supply[method], _CALLS_IN_A_ROW):
            place = f", in call {len(calls) + 1}" if calls else ""
            calls.append(Call(method, name + place, sample.leaves))
    return tuple(calls)


def _states_before(calls: Sequence[Call], runner: GraphRunner) -> Iterator[Buffers]:
    for call in calls:
        yield runner.buffers
        runner.run(call.method, call.inputs)


def expected_from_states(
    methods: Mapping[str, StatelessMethod], calls: Sequence[Call], states: Iterable[Buffers]
) -> dict[str, Expected]:
    """`states` has the buffers that each call begins with."""
    inputs: dict[str, dict[str, Inputs]] = {name: {} for name in methods}
    for call, state in zip(calls, states, strict=True):
        buffers = (state.get(name, first) for name, first in methods[call.method].used.items())
        inputs[call.method][call.name] = Inputs.of((*call.inputs, *buffers))
    found = {}
    for name, each in methods.items():
        graphs = each.quantized.float_graph, each.quantized.graph
        found[name] = expected_of(*graphs, inputs[name], {}, every_input=True)
        if each.quantized.exported.computes_nothing:
            found[name] = replace(found[name], warnings=())
    return found


def _extreme_samples(method: Method, graph: RunnableGraph) -> dict[str, Inputs]:
    """Export does not try the ends of a range, so the model itself may refuse them."""
    samples = at_extreme_sizes(method.example, method.dynamic_dims, graph.size_ranges)
    samples = {of_method(name, method.label): sample for name, sample in samples.items()}
    for name, sample in samples.items():
        try:
            graph.values_of(sample.leaves, ())
        except (RuntimeError, IndexError) as error:
            raise ToolError(
                f"The model itself fails on {name}. Narrow the min and max of its Dim.\n"
                f"{str(error).splitlines()[0]}",
                transient=False,
            ) from None
    return samples
