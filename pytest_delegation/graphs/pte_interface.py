"""The inputs and outputs of a serialized program, as the firmware has to treat them."""

import re
from dataclasses import replace
from typing import Any

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from ..inputs.example import dtype_name
from ..records.result import ProgramTensor

_QUANTIZED_DTYPES = ("int8", "uint8", "int16", "uint16")


def tensors(program: Any, plan: Any, side: str) -> tuple[ProgramTensor | None, ...]:
    """`side` is "input" or "output"."""
    found = [tensor_of(plan.values[index].val) for index in getattr(plan, f"{side}s")]
    declared = _declared(program, plan.name, side)
    positions = list(declared)
    if side == "output":
        # Upstream's numbers count updated buffers too, which the `.pte` does not return.
        positions = [n for n, each in enumerate(found) if each and each.dtype in _QUANTIZED_DTYPES]
    if len(positions) == len(declared):
        for position, (scale, zero_point) in zip(positions, declared.values(), strict=True):
            if position < len(found) and (tensor := found[position]):
                found[position] = replace(tensor, scale=scale, zero_point=zero_point)
    return tuple(found)


def tensor_of(value: Any) -> ProgramTensor | None:
    if not isinstance(value, schema.Tensor):
        return None
    return ProgramTensor(
        shape=tuple(value.sizes),
        dtype=dtype_name(get_scalar_type(value.scalar_type)),
        dim_order=tuple(map(int, value.dim_order)),
    )


def _declared(program: Any, method: str, side: str) -> dict[int, tuple[float, int]]:
    """`QuantizeInputs` and `QuantizeOutputs` leave them in methods such as `input0_scale`."""
    returned = {
        plan.name: plan.values[plan.outputs[0]].val
        for plan in program.execution_plan
        if plan.outputs and not plan.inputs
    }
    # Without a method's name, they are taken to be those of `forward`.
    prefix = f"({re.escape(method)}_)" + "?" * (method == "forward")
    declared = {}
    for name, scale in returned.items():
        if match := re.fullmatch(rf"{prefix}{side}(?P<position>\d+)_scale", name):
            zero_point = returned.get(f"{name.removesuffix('scale')}zp")
            if isinstance(scale, schema.Double) and isinstance(zero_point, schema.Int):
                declared[int(match["position"])] = float(scale.double_val), zero_point.int_val
    return dict(sorted(declared.items()))
