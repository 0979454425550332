"""The run of the `.pte` as a whole: one more sample for it, and what its outputs are held against.

The backend holds each delegate in it against its own graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..findings import Findings, ProgramRun, TransientError
from ..graphs.run import Program
from .quantization import Quantization

WHOLE_RANGE = "an input that spans the whole integer range"
# ExecuTorch 1.1 writes a scale with twelve decimals. This is less than a step of any 16-bit value.
_DIGITS = 1e-5

_NOT_RUN = (
    "The program was not run, so nothing says that it computes the right thing: {}.\n"
    'To judge only where its ops run and what memory they need, set numerics="off".'
)
_KERNELS_SKIPPED = (
    "The host has no code for {}. So the delegates after that were run on made-up values, and "
    "the program's own outputs were not compared."
)


def not_run(findings: Findings, reason: str) -> Findings:
    """The findings of a program that the host cannot run, which get no verdict."""
    error = TransientError(stage="numerics", message=_NOT_RUN.format(reason), inconclusive=True)
    return replace(findings, error=findings.error or error)


def with_program_run(findings: Findings, run: ProgramRun) -> Findings:
    findings = replace(findings, program_run=run)
    if run.matches is None:
        return not_run(findings, str(run.problem))
    if run.skipped_kernels:
        return findings.with_warnings(_KERNELS_SKIPPED.format(", ".join(run.skipped_kernels)))
    return findings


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
    expected: Sequence[Any], actual: Sequence[Any], rounding: Callable[[], Sequence[float]]
) -> str | None:
    """Words on the first output that differs. A program returns the inputs it writes to first.

    `rounding` gives how far each of `actual` may be off. It is called only if one differs at all.
    """
    first = len(actual) - len(expected)
    for index, (wanted, found) in enumerate(zip(expected, actual[first:], strict=True)):
        if not isinstance(wanted, Tensor) or not wanted.numel():
            continue
        share = _DIGITS if wanted.is_floating_point() else 0
        wanted, found = wanted.double().nan_to_num(), found.double().nan_to_num()
        excess = (wanted - found).abs() - share * wanted.abs()
        if excess.max() > 0 and (count := int((excess > rounding()[first + index]).sum())):
            return f"output {index} differs in {count:,} of {wanted.numel():,} values"
    return None
