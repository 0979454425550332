"""What one output is expected to be, and how far from it the lowered program may land."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .quantization import Quantization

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
