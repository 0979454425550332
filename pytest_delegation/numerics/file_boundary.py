"""How a finished program quantizes its inputs and outputs, as far as the file itself shows."""

import math
from typing import Any, Literal

import torch
from executorch.exir import schema

from ..findings import DEQUANTIZE_OPS, QUANTIZE_OPS
from ..graphs import pte
from .quantization import Quantization


def conversions_of(
    program: Any, plan: Any, side: Literal["input", "output"]
) -> list[Quantization | None]:
    """For an integer tensor what the file records, and for a float one what its kernel does."""
    conversions: list[Quantization | None] = []
    for index, spec in zip(
        getattr(plan, f"{side}s"), pte.interface_of(program, plan, side), strict=True
    ):
        dtype = getattr(torch, spec.dtype) if spec else None
        if spec and dtype and dtype.is_floating_point:
            conversions.append(_of_kernel(plan, index, side))
        elif spec and dtype and spec.scale and spec.zero_point is not None:
            limits = torch.iinfo(dtype)
            conversions.append(
                Quantization(spec.scale, spec.zero_point, limits.min, limits.max, dtype)
            )
        else:
            conversions.append(None)
    return conversions


def _of_kernel(plan: Any, index: int, side: str) -> Quantization | None:
    """The conversion that is the only reader of a float input, or the writer of a float output."""
    users = [call for call in pte.instructions(plan) if index in pte.values_used_by(call)]
    if len(users) != 1 or not isinstance(call := users[0], schema.KernelCall):
        return None
    op = pte.op_of(plan, call)
    if not op.startswith(QUANTIZE_OPS if side == "input" else DEQUANTIZE_OPS):
        return None
    values = [plan.values[each].val for each in call.args]
    integers = pte.tensor_of(values[-1 if side == "input" else 0])
    kinds = [type(value) for value in values[1:5]]
    if integers is None or kinds != [schema.Double, schema.Int, schema.Int, schema.Int]:
        return None
    scale = float(values[1].double_val)
    zero_point, lowest, highest = (value.int_val for value in values[2:5])
    if not 0 < scale < math.inf:
        return None
    return Quantization(scale, zero_point, lowest, highest, getattr(torch, integers.dtype))
