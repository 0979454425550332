"""The signal-to-quantization-noise ratio."""

import math

from torch import Tensor

# Stands for infinity, which JSON cannot hold.
BEST_DB = 200.0
# Below this, a pass proves little.
POOR_DB = 10.0


def energy(tensor: Tensor) -> float:
    return float(tensor.double().nan_to_num(0.0, 0.0, 0.0).square().sum())


def decibels(signal: float, noise: float) -> float:
    if not noise or not signal:
        return -BEST_DB if noise else BEST_DB
    return max(-BEST_DB, min(BEST_DB, 10 * (math.log10(signal) - math.log10(noise))))
