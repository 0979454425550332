"""Compare one output of the lowered program with what the quantized model gives."""

import torch
from torch import Tensor

from ..errors import ToolError
from ..findings import Comparison, MeasuredOutput
from .expected import Expectation
from .tolerance import distances_of

# Stands for NaN and infinity, which JSON cannot hold.
_BEYOND_MEASURE = 1e9
# Dequantized values are float32, so a whole number of steps comes out a little off.
_STEP_DECIMALS = 2


def compare_output(
    expected: Expectation, actual: Tensor, output: int, sample: str
) -> MeasuredOutput:
    if actual.shape != expected.values.shape:
        raise ToolError(
            f"The lowered program's output {output} has shape {tuple(actual.shape)}, "
            f"and the model's has {tuple(expected.values.shape)}.",
            transient=False,
        )
    steps = distance(expected, actual) / expected.step
    steps = steps.nan_to_num(_BEYOND_MEASURE).clamp(max=_BEYOND_MEASURE)
    steps = steps.round(decimals=_STEP_DECIMALS)
    limit = round(expected.limit_steps, _STEP_DECIMALS)
    distances = distances_of(steps)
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


def distance(expected: Expectation, actual: Tensor) -> Tensor:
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
