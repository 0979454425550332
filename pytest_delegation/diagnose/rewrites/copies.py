"""The same op on a row-major copy, for a kernel that cannot take its input's dim order.

These suit almost any op, so they are not registered: only an op with that fault gets them.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ...graphs.exported import named_arguments, schema_of
from ..ops import Op, stored_value
from .registry import ANY_OP, Rewrite

_COPY = "{}.clone(memory_format=torch.contiguous_format)"


def on_a_copy(op: Op) -> str | None:
    return same_call(op, _copied)


def same_call(op: Op, code_of: Callable[[str, Any], str]) -> str | None:
    """The op as a call, with `code_of(name, value)` for each of its tensors."""
    if len(op.calls) != 1 or not op.tensors or not schema_of(op.result):
        return None
    written = dict(zip(op.tensor_names, op.tensors, strict=True))
    arguments = []
    for position, (name, value) in enumerate(named_arguments(op.result).items()):
        code = code_of(written[name], value) if name in written else repr(value)
        arguments.append(code if position < len(op.result.args) else f"{name}={code}")
    return f"{_function_for(op.name)}({', '.join(arguments)})"


def _function_for(name: str) -> str:
    if hasattr(torch, name):
        return f"torch.{name}"
    return f"F.{name}" if hasattr(F, name) else f"torch.ops.aten.{name}"


def _copied(name: str, value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{_COPY.format('each')} for each in {name}]"
    has_one_order = getattr(value.meta.get("val"), "ndim", 0) < 2
    return name if has_one_order or stored_value(value) is not None else _COPY.format(name)


def softmax_by_rows(x: torch.Tensor, dim: int) -> torch.Tensor:
    rows = x.clone(memory_format=torch.contiguous_format).transpose(dim, -1)
    return rows.flatten(0, -2).softmax(-1).reshape(rows.shape).transpose(dim, -1)


def softmax_over_rows(op: Op) -> str | None:
    is_inner = op["dim"] % len(op.shape) != len(op.shape) - 1
    return f"softmax_by_rows(x, {op['dim']})" if is_inner else None


def _and_back(rewrite: Rewrite) -> Rewrite:
    """A convolution that follows needs a channels-last input again."""

    def on_a_copy_and_back(op: Op) -> str | None:
        result = op.result.meta["val"]
        is_image = isinstance(result, torch.Tensor) and result.ndim == 4
        code = rewrite.write(op) if is_image else None
        return code and f"{code}.contiguous(memory_format=torch.channels_last)"

    return Rewrite(on_a_copy_and_back, f"{rewrite.summary}, and back", rewrite.ops)


_BY_ROWS = Rewrite(softmax_over_rows, "over the rows of a row-major copy", ("softmax",))
_ON_A_COPY = Rewrite(on_a_copy, "on a row-major copy", (ANY_OP,))
COPIES = (_BY_ROWS, _and_back(_BY_ROWS), _ON_A_COPY, _and_back(_ON_A_COPY))
