"""The same op, kept apart from its neighbours, for a compiler that goes wrong when it merges them.

These suit almost any op, so they are not registered: only an op with that fault gets them.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from ...execute.graphs.exported import named_arguments, schema_of
from ..ops import Op, stored_value
from .convolution import with_padding_first
from .registry import ANY_OP, Rewrite


def kept_apart(x: torch.Tensor) -> torch.Tensor:
    # Adding zero keeps Vela from merging the ops before and after it, which it does wrongly.
    return x + 0.0


def _is_computed_float(node: Any) -> bool:
    values = tree_leaves(node.meta.get("val"))
    is_float = len(values) == 1 and isinstance(values[0], torch.Tensor)
    return is_float and values[0].is_floating_point() and stored_value(node) is None


def _with_inputs_through(helper: str, op: Op) -> str | None:
    def code_of(name: str, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{helper}(each) for each in {name}]"
        return f"{helper}({name})" if _is_computed_float(value) else name

    code = same_call(op, code_of)
    return code if code and helper in code else None


def _with_result_through(helper: str, op: Op) -> str | None:
    code = same_call(op, lambda name, _: name) if _is_computed_float(op.result) else None
    return code and f"{helper}({code})"


def apart_from_its_inputs(op: Op) -> str | None:
    return _with_inputs_through("kept_apart", op)


def copied(x: torch.Tensor) -> torch.Tensor:
    # Vela can lose a slice that goes straight into a sum or difference, but not into a product.
    return x * 1.0


def on_copied_inputs(op: Op) -> str | None:
    return _with_inputs_through("copied", op)


def apart_from_its_users(op: Op) -> str | None:
    return _with_result_through("kept_apart", op)


def stored_first(x: torch.Tensor) -> torch.Tensor:
    # Vela merges slices and chains of elementwise ops, but not across a maximum of one value.
    return x.unsqueeze(-1).amax(-1)


def out_of_the_chain(op: Op) -> str | None:
    return _with_result_through("stored_first", op)


def on_stored_inputs(op: Op) -> str | None:
    return _with_inputs_through("stored_first", op)


def squeezed_apart(op: Op) -> str | None:
    """A reduction that drops its dims is itself followed by a reshape."""
    if op["keepdim"] or not op["dim"]:
        return None
    return f"kept_apart(x.{op.name}({op['dim']}, keepdim=True)).squeeze({op['dim']})"


def padded_apart(op: Op) -> str | None:
    """Where a stride leaves rows unread, the backend itself puts a slice before the op."""
    if isinstance(op["padding"], str):
        return None
    amounts = op.sizes("padding", len(op.shape_of("weight")) - 2)
    return with_padding_first(op, [(amount, amount) for amount in amounts])


def strided_by_slicing(op: Op) -> str | None:
    """Vela takes a convolution with a large stride apart into one for each tap."""
    strides = op.sizes("stride", len(op.shape_of("weight")) - 2)
    if max(strides) <= 3:
        return None
    settings = ", ".join(f"{name}={op[name]!r}" for name in ("padding", "dilation", "groups"))
    steps = ", ".join(f"::{stride}" for stride in strides)
    return f"F.{op.name}(x, weight, {op.optional('bias')}, {settings})[..., {steps}]"


BARRIERS = (
    Rewrite(padded_apart, "with the padding done first", ("conv1d", "conv2d")),
    Rewrite(squeezed_apart, "kept apart from its squeeze", ("amin",)),
    Rewrite(apart_from_its_inputs, "kept apart from what comes before it", (ANY_OP,)),
    Rewrite(on_copied_inputs, "on copies of its inputs", (ANY_OP,)),
    Rewrite(apart_from_its_users, "kept apart from what comes after it", (ANY_OP,)),
    Rewrite(out_of_the_chain, "with its result stored before the next op", (ANY_OP,)),
    Rewrite(on_stored_inputs, "on inputs that are stored first", (ANY_OP,)),
    Rewrite(strided_by_slicing, "with stride 1, and a slice", ("conv1d", "conv2d")),
)


# The same op on a row-major copy, for a kernel that cannot take its input's dim order.
# Like the barriers, the copies suit almost any op. Only an op with that fault gets them.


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
