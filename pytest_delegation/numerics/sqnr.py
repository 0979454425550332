"""The signal-to-quantization-noise ratio."""

import math

from torch import Tensor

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
