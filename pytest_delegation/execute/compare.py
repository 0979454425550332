"""Compare two values: element by element under a `Tolerance`, or as a signal and its noise."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """How far each element may be off. The three amounts add up."""

    absolute: float = 0.0
    # Shares of the expected element, and of the largest expected element.
    relative: float = 0.0
    share_of_peak: float = 0.0


EXACT = Tolerance()


@dataclass(frozen=True)
class Difference:
    largest: float
    elements_off: int
    elements: int

    @property
    def share(self) -> str:
        return f"{self.elements_off:,} of {self.elements:,} values"


def compare(expected: Any, actual: Any, tolerance: Tolerance = EXACT) -> Difference:
    """Tensors of other shapes are infinitely far apart, and so are other unequal values."""
    if not (isinstance(expected, Tensor) and isinstance(actual, Tensor)):
        is_equal = type(expected) is type(actual) and expected == actual
        return Difference(0.0, 0, 1) if is_equal else Difference(math.inf, 1, 1)
    if expected.shape != actual.shape:
        return Difference(math.inf, max(1, expected.numel()), expected.numel())
    if expected.is_complex() and actual.is_complex():
        expected, actual = torch.view_as_real(expected), torch.view_as_real(actual)
    if not expected.numel():
        return Difference(0.0, 0, 0)
    distances, sizes = distance(expected, actual), expected.double().nan_to_num(0.0, 0.0, 0.0).abs()
    limit = tolerance.absolute + tolerance.relative * sizes + tolerance.share_of_peak * sizes.max()
    return Difference(float(distances.max()), int((distances > limit).sum()), expected.numel())


def agree(expected: Any, actual: Any, tolerance: Tolerance = EXACT) -> bool:
    return not compare(expected, actual, tolerance).elements_off


def distance(expected: Tensor, actual: Tensor) -> Tensor:
    """For each element. Two NaNs are equal, and one NaN is infinitely far from any number."""
    wanted, found = expected.double(), actual.double()
    is_same = (wanted == found) | (wanted.isnan() & found.isnan())
    return (wanted - found).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0.0)


def score_gap(scores: Tensor, dim: int | None, indices: Tensor) -> Tensor:
    """The distance of an argmax: how far the score of each chosen element lies below the best."""
    scores = scores.flatten() if dim is None else scores.movedim(dim, -1)
    chosen = indices.long().reshape(*scores.shape[:-1], 1)
    valid = chosen.clamp(0, scores.shape[-1] - 1)
    gap = scores.amax(-1, keepdim=True) - scores.gather(-1, valid)
    return gap.masked_fill(chosen != valid, math.inf).reshape(indices.shape)


# The signal-to-quantization-noise ratio.

# Stands for infinity, which JSON cannot hold.
_BEST_DB = 200.0
_VAST = 1e100


def energy(tensor: Tensor) -> float:
    return float(tensor.double().nan_to_num(0.0, 0.0, 0.0).square().sum())


def error(exact: Tensor, rounded: Tensor) -> Tensor:
    """The difference: zero where `exact` is not finite, and vast where only `rounded` is not."""
    difference = (rounded.double() - exact.double()).nan_to_num(_VAST, _VAST, _VAST)
    return difference.masked_fill(~exact.isfinite(), 0.0)


def sqnr(exact: Tensor, rounded: Tensor) -> float:
    return round(decibels(energy(exact), energy(error(exact, rounded))), 1)


def decibels(signal: float, noise: float) -> float:
    if not noise or not signal:
        return -_BEST_DB if noise else _BEST_DB
    return max(-_BEST_DB, min(_BEST_DB, 10 * (math.log10(signal) - math.log10(noise))))
