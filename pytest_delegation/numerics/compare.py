"""Compare what the lowered program computes with the reference."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ..records.errors import ToolError
from ..records.result import Comparison
from .boundary import Boundary
from .calls import Array, Call, MakeCalls
from .distances import Distances
from .layers.compare import compare_layers
from .limits import Expectation
from .measurement import LayerFault, MeasuredOutput, Measurement
from .programs import Program
from .reference import Reference, Sample

# Stands for NaN and infinity, which JSON cannot hold.
_BEYOND_MEASURE = 1e9
# Dequantized values are float32, so a whole number of steps comes out a little off.
_STEP_DECIMALS = 2


@dataclass(frozen=True)
class Compared:
    measurement: Measurement
    expected_at: Mapping[LayerFault, Array]

    def expected_layer(self, tolerance: float | None) -> Array | None:
        """What the first wrong layer should hold."""
        fault = self.measurement.layers.first_fault(tolerance)
        return self.expected_at[fault] if fault else None


def compare(
    reference: Reference,
    program: Program,
    make_calls: MakeCalls,
    *,
    runner: str,
    boundary: Boundary,
    root: Path,
) -> Compared:
    calls = _calls(reference, make_calls, boundary)
    outputs = tuple(
        compare_output(expected, call.outputs[index], index, sample.name)
        for sample, call in calls
        for index, expected in sample.expected.items()
    )
    layers, expected_at = compare_layers(program, calls, root)
    return Compared(Measurement(runner, reference.sqnr_db, outputs, layers), expected_at)


def _calls(
    reference: Reference, make_calls: MakeCalls, boundary: Boundary
) -> list[tuple[Sample, Call]]:
    """Each sample with the lowered program's call on it, as if that took and returned floats."""
    takes, returns = boundary.takes, boundary.returns
    inputs = [
        [q.quantize(leaf) if q else leaf for leaf, q in zip(sample.leaves, takes, strict=True)]
        for sample in reference.samples
    ]
    calls = []
    for sample, call in zip(reference.samples, make_calls(inputs), strict=True):
        # A program that writes to an input returns that input first.
        outputs = zip(call.outputs[-len(returns) :], returns, strict=True)
        floats = [q.dequantize(output) if q else output for output, q in outputs]
        calls.append((sample, replace(call, outputs=floats)))
    return calls


def compare_output(
    expected: Expectation, actual: Tensor, output: int, sample: str
) -> MeasuredOutput:
    if actual.shape != expected.values.shape:
        raise ToolError(
            f"The lowered program's output {output} has shape {tuple(actual.shape)}, "
            f"and the model's has {tuple(expected.values.shape)}.",
            transient=False,
        )
    steps = _distance(expected, actual) / expected.step
    steps = steps.nan_to_num(_BEYOND_MEASURE).clamp(max=_BEYOND_MEASURE)
    steps = steps.round(decimals=_STEP_DECIMALS)
    limit = round(expected.limit_steps, _STEP_DECIMALS)
    distances = Distances.of(steps)
    off = distances.elements_beyond(limit)
    worst = tuple(int(i) for i in torch.unravel_index(steps.argmax(), steps.shape))
    comparison = Comparison(
        output=output,
        sample=sample,
        matches=off <= expected.elements_may_differ,
        max_steps=float(steps.max()),
        limit_steps=float(limit),
        step_size=expected.step,
        elements=steps.numel(),
        elements_off=off,
        worst_index=worst,
        expected=f"{expected.values[worst].item():.6g}",
        actual=f"{actual[worst].item():.6g}",
        channels_off=distances.channels_beyond(limit),
    )
    return MeasuredOutput(comparison, distances, expected.capped)


def _distance(expected: Expectation, actual: Tensor) -> Tensor:
    if expected.choice is None:
        wanted, found = expected.values.double(), actual.double()
        same = (wanted == found) | (wanted.isnan() & found.isnan())
        return (wanted - found).abs().masked_fill(same, 0.0)
    # For an argmax: how far the chosen element's score lies below the best.
    scores, dim = expected.choice.scores, expected.choice.dim
    scores = scores.flatten() if dim is None else scores.movedim(dim, -1)
    chosen = actual.long().reshape(*scores.shape[:-1], 1)
    valid = chosen.clamp(0, scores.shape[-1] - 1)
    gap = scores.amax(-1, keepdim=True) - scores.gather(-1, valid)
    return gap.masked_fill(chosen != valid, torch.inf).reshape(actual.shape)
