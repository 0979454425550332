"""Confirm that two modules give the same floats."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...inputs.example import Inputs
from ...model import private_copy

_RELATIVE_ERROR = 1e-4


def computes_the_same(one: nn.Module, other: nn.Module, samples: Iterable[Inputs]) -> bool:
    # A call may change a buffer, so copies are run.
    one, other = private_copy(one), private_copy(other)
    with torch.no_grad():
        return all(
            _is_close(expected, actual)
            for sample in samples
            for expected, actual in zip(
                tree_leaves(sample.pass_to(one)), tree_leaves(sample.pass_to(other)), strict=True
            )
        )


def _is_close(expected: Any, actual: Any) -> bool:
    if not isinstance(expected, Tensor):
        return bool(expected == actual)
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(expected, actual)
    largest = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(actual, expected, rtol=0, atol=_RELATIVE_ERROR * largest, equal_nan=True)
