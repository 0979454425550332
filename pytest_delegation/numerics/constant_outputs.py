"""Find the outputs that do not depend on the input, on which a comparison proves little."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .outputs import measured_nodes
from .programs import Program
from .quantization import Quantization


def constant_outputs(
    program: Program, samples: Sequence[Sequence[Any]], steps: Mapping[int, float]
) -> list[int]:
    """Those that stay within a step on the samples, on zeros and on noise."""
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
