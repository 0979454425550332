"""Compare what the lowered program computes with the reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..records.errors import ToolError
from ..records.result import Comparison, Numerics
from .limits import Expectation
from .reference import Reference

# Stands for NaN and infinity, which JSON cannot hold.
_BEYOND_MEASURE = 1e9
# Dequantized values are float32, so a whole number of steps comes out a little off.
_STEP_DECIMALS = 2


def compare(
    reference: Reference,
    run: Callable[[list[Any]], list[Any]],
    *,
    runner: str,
    tolerance: float | None,
    quantized_io: bool,
) -> tuple[Numerics, tuple[str, ...]]:
    """The figures, and the warnings that go with them."""
    comparisons = []
    capped = set()
    for sample in reference.samples:
        leaves = [
            quantization.quantize(leaf) if quantized_io and quantization else leaf
            for leaf, quantization in zip(sample.leaves, reference.input_quantization, strict=True)
        ]
        # A program that writes to an input returns that input first.
        outputs = run(leaves)[-len(reference.output_quantization) :]
        for index, expected in sample.expected.items():
            actual, quantization = outputs[index], reference.output_quantization[index]
            if quantized_io and quantization and expected.values.is_floating_point():
                actual = quantization.dequantize(actual)
            comparisons.append(compare_output(expected, actual, index, sample.name, tolerance))
            if expected.capped and tolerance is None:
                capped.add(index)
    worst = max(comparisons, key=lambda c: (not c.matches, c.max_steps / (c.limit_steps or 1)))
    numerics = Numerics(
        runner=runner,
        matches=worst.matches,
        max_steps=worst.max_steps,
        limit_steps=worst.limit_steps,
        sqnr_db=reference.sqnr_db,
        comparisons=tuple(comparisons),
    )
    cap_warnings = [
        f"Output {index}: quantization's own error is so large that the limit was capped at a "
        "quarter of the output's range. Calibrate with data like the real input."
        for index in sorted(capped)
    ]
    return numerics, (*reference.warnings, *cap_warnings)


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
    channels = off.movedim(1, 0).flatten(1).any(1).nonzero().flatten() if off.ndim > 1 else ()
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
        channels_off=tuple(map(int, channels)),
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
