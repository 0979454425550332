"""Grids and the like, which `forward` counts up in integers on every call."""

import operator

import torch
from torch.fx import Node

from ...execute.graphs.exported import called_op, short_name, upstream
from ..ops import Op
from .registry import ANY_OP, rewrite

_COUNTERS = ("arange", "linspace")
_DEFAULTS = ("device", "layout", "pin_memory")


def is_fixed(node: Node) -> bool:
    """Whether the node depends on no input, weight or random number."""
    return all(
        each.op == "call_function"
        and torch.Tag.nondeterministic_seeded not in getattr(each.target, "tags", ())
        for each in upstream(node)
    )


def is_finished_grid(node: Node) -> bool:
    """Whether the node is fixed, is made by counting, and goes into something that is not fixed."""
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.dtype == torch.bool or not is_fixed(node):
        return False
    is_counted = any(short_name(each) in _COUNTERS for each in upstream(node))
    return is_counted and not all(map(is_fixed, node.users))


def _as_python(node: Node) -> str:
    # A node's repr is its name, which is what the lines before it have assigned.
    args = [repr(str(each) if type(each) is torch.device else each) for each in node.args]
    args += [f"{key}={value!r}" for key, value in node.kwargs.items() if key not in _DEFAULTS]
    if node.target is operator.getitem:
        return f"{args[0]}[{args[1]}]"
    if callable(getattr(torch, name := short_name(node), None)):
        return f"torch.{name}({', '.join(args)})"
    if hasattr(torch.Tensor, name):
        return f"{args[0]}.{name}({', '.join(args[1:])})"
    return f"torch.ops.{called_op(node)}({', '.join(args)})"


@rewrite("computed once, in float", ANY_OP)
def grid_computed_once(op: Op) -> str | None:
    # An index has to stay an integer.
    if not is_finished_grid(op.result) or "embedding" in map(short_name, op.result.users):
        return None
    name = f"{op.result.name}_grid"
    *steps, last = sorted(upstream(op.result))
    if not steps:
        return f"{name.upper()} = {_as_python(last)}.float()\n{name.upper()}"
    body = [
        *(f"{step} = {_as_python(step)}" for step in steps),
        f"return {_as_python(last)}.float()",
    ]
    function = "\n    ".join([f"def make_{name}():", *body])
    return f"{function}\n\n\n{name.upper()} = make_{name}()\n{name.upper()}"


@rewrite("of counted positions, as a slice", "embedding")
def positions_as_slice(op: Op) -> str | None:
    positions = op["indices"]
    is_counted = short_name(positions) == "arange" and len(positions.args) <= 2
    if not is_counted or not all(type(each) is int for each in positions.args):
        return None
    start, stop = (0, *positions.args)[-2:]
    return f"x[{start}:{stop}]"
