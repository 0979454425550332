"""The run of the `.pte` as a whole: one more sample for it, and what its outputs are held against.

The backend holds each delegate in it against its own graph.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..graphs.run import Program
from .quantization import Quantization

WHOLE_RANGE = "an input that spans the whole integer range"
# Float ops round by how their tensors lie in memory, and a quantize op after them turns that into
# whole steps. A wrong address or constant does far more than this share of an output's range.
_SHARE_WITH_CPU_OPS = 0.1
# ExecuTorch 1.1 writes a scale with twelve decimals. This is less than a step of any 16-bit value.
_DIGITS = 1e-5


def spanning_the_range(program: Program, leaves: Sequence[Any]) -> list[Any]:
    """The sample, with each quantized input's values spread evenly over all that it can hold.

    Real data seldom reaches the ends, where sums overflow and tables have their last entries.
    """
    generator = torch.Generator().manual_seed(0)

    def spread(leaf: Any, quantization: Quantization | None) -> Any:
        if quantization is None:
            return leaf
        integers = torch.linspace(quantization.lowest, quantization.highest, leaf.numel()).round()
        shuffled = integers[torch.randperm(leaf.numel(), generator=generator)]
        return quantization.dequantize(shuffled).reshape(leaf.shape).to(leaf.dtype)

    return list(map(spread, leaves, map(Quantization.of_input, program.inputs)))


def first_difference(
    expected: Sequence[Any], actual: Sequence[Any], *, has_cpu_ops: bool
) -> str | None:
    """Words on the first output that differs. A program returns the inputs it writes to first."""
    for index, (wanted, found) in enumerate(zip(expected, actual[-len(expected) :], strict=True)):
        if not isinstance(wanted, Tensor) or not wanted.numel():
            continue
        share = _DIGITS if wanted.is_floating_point() else 0
        wanted, found = wanted.double().nan_to_num(), found.double().nan_to_num()
        limit = _SHARE_WITH_CPU_OPS * wanted.abs().max() if has_cpu_ops else share * wanted.abs()
        if count := int(((wanted - found).abs() > limit).sum()):
            return f"output {index} differs in {count:,} of {wanted.numel():,} values"
    return None
