"""What each output is expected to be, and how far from that the lowered program may land."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..errors import ToolError
from ..graphs.exported import called_op, named_arguments, traced_shape
from ..graphs.run import Program, Run
from ..inputs.example import Inputs
from .quantization import Quantization, layers_of
from .sqnr import decibels, energy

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


def measured_nodes(program: Program) -> list[Any]:
    """The outputs, with an argmax replaced by its scores, since a near tie can fall either way."""
    return [picks.scores if (picks := picks_of(node)) else node for node in program.outputs]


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
    warnings: tuple[str, ...] = ()


def expected_of(
    float_program: Program | None,
    program: Program,
    inputs: Mapping[str, Inputs],
    resized: Mapping[str, Inputs],
    *,
    slow: bool = False,
    every_input: bool = False,
) -> Expected:
    """`program` is the one to be lowered; `float_program` is what it was quantized from.

    Some of `inputs` are compared, unless `every_input` is, and all of `resized`.
    A `slow` runner gets the fewest samples, and starts anew for each.
    """
    given = {name: sample.leaves for name, sample in inputs.items()}
    run, float_run = Run(program), Run(float_program) if float_program else None
    chosen = list(given.items()) if every_input else _chosen(program, given, slow)
    chosen += [(name, sample.leaves) for name, sample in resized.items()]
    samples = [
        Sample(name, leaves, _expectations(program, run, float_run, leaves))
        for name, leaves in chosen
    ]
    if not samples[0].expected:
        problem = "The model returns no tensor with elements, so nothing can be compared."
        raise ToolError(problem, transient=False)
    first = list(given.values())[:_LEAST_SAMPLES]
    steps = {index: expected.step for index, expected in samples[0].expected.items()}
    warnings = [
        f"Output {index} is constant: it hardly depends on the input, so the comparison proves "
        "little. Use trained weights and real calibration data."
        for index in constant_outputs(program, first, steps)
    ]
    later = 1 if program.state else _LEAST_SAMPLES
    return Expected(
        samples=(*samples[:later], *(_with_widest_limits(s, samples) for s in samples[later:])),
        sqnr_db=worst_sqnr(float_program, program, first) if float_program else None,
        warnings=tuple(warnings),
    )


def worst_sqnr(float_program: Program, program: Program, samples: Sequence[Leaves]) -> float | None:
    """The worst output's SQNR over all samples. Inputs are not clamped: clipping is real error."""
    signal: dict[int, float] = {}
    noise: dict[int, float] = {}
    for leaves in samples:
        quantized = program.values_of(leaves, measured_nodes(program))
        floats = float_program.values_of(leaves, measured_nodes(float_program))
        for index, value in enumerate(floats):
            if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
                signal[index] = signal.get(index, 0.0) + energy(value)
                noise[index] = noise.get(index, 0.0) + energy(value - quantized[index])
    return min((round(decibels(signal[index], noise[index]), 1) for index in signal), default=None)


def _chosen(program: Program, given: dict[str, Leaves], slow: bool) -> list[tuple[str, Leaves]]:
    if slow:
        return list(given.items())[: 1 if program.state else _LEAST_SAMPLES]
    shapes = (traced_shape(node.meta["val"]) for node in layers_of(program))
    elements = sum(math.prod(shape) for shape in shapes if shape is not None)
    count = min(len(given), max(_LEAST_SAMPLES, _CHEAP_ELEMENTS // (elements or _CHEAP_ELEMENTS)))
    if not program.state:
        return list(given.items())[:count]
    calls = islice(cycle(given.items()), max(count, _LEAST_CALLS_WITH_STATE))
    return [(f"{name}, in call {n + 1}" if n else name, x) for n, (name, x) in enumerate(calls)]


def _expectations(
    program: Program, run: Run, float_run: Run | None, leaves: Leaves
) -> dict[int, Expectation]:
    outputs, nodes = program.outputs, measured_nodes(program)
    values = run.values_of(leaves, [*outputs, *nodes])
    floats: list[Any] = [None] * len(nodes)
    if float_run:
        # An input beyond the calibrated range would inflate quantization's error, and the limit.
        ranges = map(Quantization.of_input, program.inputs)
        clamped = [x.clamp(*q.float_range) if q else x for x, q in zip(leaves, ranges, strict=True)]
        floats = float_run.values_of(clamped, measured_nodes(float_run.program))
    expected = {}
    for index, (output, node) in enumerate(zip(outputs, nodes, strict=True)):
        value, measured = values[index], values[len(outputs) + index]
        if not isinstance(value, Tensor) or not value.numel():
            continue
        expected[index] = expect(
            measured,
            floats[index],
            Quantization.of(node),
            program_is_quantized=program.is_quantized,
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
    program: Program, samples: Sequence[Sequence[Any]], steps: Mapping[int, float]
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

    nodes = measured_nodes(program)
    pairs = list(zip(samples[0], map(Quantization.of_input, program.inputs), strict=True))
    made_up = [[varied(*pair, noisy) for pair in pairs] for noisy in (True, False)]
    first = program.values_of(samples[0], nodes)
    constant = list(steps)
    for leaves in [*samples[1:], *made_up]:
        if not constant:
            break
        try:
            other = program.values_of(leaves, nodes)
        except (RuntimeError, IndexError):
            # A made-up input may be invalid for this model, such as a zero divisor.
            continue
        constant = [i for i in constant if _alike(first[i], other[i], steps[i])]
    return constant


def _alike(first: Tensor, other: Tensor, step: float) -> bool:
    slack = 1.01 * step if first.is_floating_point() else 0.0
    return first.shape == other.shape and torch.allclose(first.double(), other.double(), 0, slack)


# Tensors are compared element by element, which needs dense ones whose shape is fixed.


@contextmanager
def fixed_shapes_assumed(*programs: Program) -> Iterator[None]:
    """Blame a failure on an op such as `nonzero`. Shapes that happen to agree are compared."""
    try:
        yield
    except (RuntimeError, IndexError, ValueError) as error:
        for node in (node for program in programs for node in program.graph.nodes):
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
