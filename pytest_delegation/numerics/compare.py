"""Compare what the lowered program computes with the reference."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ..records.errors import ToolError
from ..records.result import Comparison, Numerics
from .boundary import Boundary
from .calls import Array, Call, MakeCalls
from .layers.compare import compare_layers
from .limits import Expectation, channels_of
from .programs import Program
from .reference import Reference, Sample

# Stands for NaN and infinity, which JSON cannot hold.
_BEYOND_MEASURE = 1e9
# Dequantized values are float32, so a whole number of steps comes out a little off.
_STEP_DECIMALS = 2


@dataclass(frozen=True)
class Compared:
    numerics: Numerics
    warnings: tuple[str, ...]
    # What the first wrong layer should hold.
    expected_layer: Array | None


def compare(
    reference: Reference,
    program: Program,
    make_calls: MakeCalls,
    *,
    runner: str,
    tolerance: float | None,
    boundary: Boundary,
    root: Path,
) -> Compared:
    calls = _calls(reference, make_calls, boundary)
    comparisons = [
        compare_output(expected, call.outputs[index], index, sample.name, tolerance)
        for sample, call in calls
        for index, expected in sample.expected.items()
    ]
    layers = compare_layers(program, calls, tolerance, root)
    # A tolerance is the user's own limit for the outputs, and holds whatever the layers show.
    covered = layers.covered if tolerance is None else ()
    comparisons = [replace(c, covered_by_layers=c.sample in covered) for c in comparisons]
    worst = max(comparisons, key=lambda c: (c.is_fault, c.max_steps / (c.limit_steps or 1)))
    numerics = Numerics(
        runner=runner,
        matches=not worst.is_fault and layers.divergence is None,
        max_steps=worst.max_steps,
        limit_steps=worst.limit_steps,
        sqnr_db=reference.sqnr_db,
        comparisons=tuple(comparisons),
        layers_compared=layers.compared,
        layers_total=layers.total,
        first_divergence=layers.divergence,
    )
    capped = {
        index
        for sample, _ in calls
        for index, expected in sample.expected.items()
        if expected.capped and tolerance is None and not layers.compared
    }
    cap_warnings = [
        f"Output {index}: quantization's own error is so large that the limit was capped at a "
        "quarter of the output's range, so the comparison proves little."
        for index in sorted(capped)
    ]
    return Compared(numerics, (*reference.warnings, *cap_warnings), layers.expected)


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
    expected: Expectation, actual: Tensor, output: int, sample: str, tolerance: float | None
) -> Comparison:
    if actual.shape != expected.values.shape:
        raise ToolError(
            f"The lowered program's output {output} has shape {tuple(actual.shape)}, "
            f"and the model's has {tuple(expected.values.shape)}.",
            transient=False,
        )
    steps = _distance(expected, actual) / expected.step
    steps = steps.nan_to_num(_BEYOND_MEASURE).clamp(max=_BEYOND_MEASURE)
    steps = steps.round(decimals=_STEP_DECIMALS)
    limit = round(expected.limit_steps, _STEP_DECIMALS) if tolerance is None else tolerance
    off = steps > limit
    may_differ = expected.elements_may_differ if tolerance is None else 0
    worst = tuple(int(i) for i in torch.unravel_index(steps.argmax(), steps.shape))
    return Comparison(
        output=output,
        sample=sample,
        matches=int(off.sum()) <= may_differ,
        max_steps=float(steps.max()),
        limit_steps=float(limit),
        step_size=expected.step,
        elements=steps.numel(),
        elements_off=int(off.sum()),
        worst_index=worst,
        expected=f"{expected.values[worst].item():.6g}",
        actual=f"{actual[worst].item():.6g}",
        channels_off=channels_of(off),
    )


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
