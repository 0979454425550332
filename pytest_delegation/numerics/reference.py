"""Run the PyTorch models: what to expect of the lowered program, and how much that proves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

from torch import Tensor

from ..graphs.sizes import traced_shape
from ..inputs.example import Inputs
from ..records.errors import ToolError
from .constant_outputs import constant_outputs
from .layer import layers_of
from .limits import Choice, Expectation, expect
from .outputs import measured_nodes, picks_of
from .programs import Program, Run
from .quantization import Quantization
from .sqnr import decibels, energy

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
class Reference:
    # For one call after another.
    samples: tuple[Sample, ...]
    sqnr_db: float | None
    warnings: tuple[str, ...]


def build_reference(
    float_program: Program | None,
    program: Program,
    inputs: Mapping[str, Inputs],
    resized: Mapping[str, Inputs],
    *,
    slow: bool,
) -> Reference:
    """`program` is the one to be lowered; `float_program` is what it was quantized from.

    Some of `inputs` are compared, and all of `resized`. A `slow` runner gets the fewest samples,
    and starts anew for each.
    """
    given = {name: sample.leaves for name, sample in inputs.items()}
    run, float_run = Run(program), Run(float_program) if float_program else None
    chosen = [*_chosen(program, given, slow), *((n, x.leaves) for n, x in resized.items())]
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
    return Reference(
        samples=(*samples[:later], *(_with_widest_limits(s, samples) for s in samples[later:])),
        sqnr_db=worst_sqnr(float_program, program, first) if float_program else None,
        warnings=tuple(warnings),
    )


def worst_sqnr(float_program: Program, program: Program, samples: Sequence[Leaves]) -> float | None:
    """Of the worst output, over all samples. Inputs are not clamped: clipping is real error."""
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
