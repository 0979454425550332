"""The sizes in a graph, which are symbols where they may change from call to call."""

import math
from typing import Any

from torch import SymInt, Tensor
from torch.export import ExportedProgram

from ..inputs.dynamic import SizeRange, SizeRanges
from .exported import user_inputs


def traced_size(size: int | SymInt) -> int:
    """What it was for the example input, or -1 if it depends on the data."""
    if isinstance(size, int):
        return size
    return -1 if size.node.hint is None else int(size.node.hint)


def traced_shape(value: object) -> tuple[int, ...] | None:
    """None for what is no tensor, or has a size that depends on the data."""
    if not isinstance(value, Tensor):
        return None
    shape = tuple(map(traced_size, value.shape))
    return None if -1 in shape else shape


def size_ranges(program: ExportedProgram) -> SizeRanges:
    values = (node.meta.get("val") for node in user_inputs(program))
    shapes: list[Any] = [value.shape for value in values if isinstance(value, Tensor)]
    ranges = [
        {
            dim: _range(size.node.expr, program.range_constraints)
            for dim, size in enumerate(shape)
            if isinstance(size, SymInt) and size.node.expr.free_symbols
        }
        for shape in shapes
    ]
    return ranges if any(ranges) else ()


def _range(size: Any, constraints: dict[Any, Any]) -> SizeRange:
    """An input's size grows with its symbols, as in `2 * n + 1`. None of them is taken as 0."""
    bounds = {symbol: constraints[symbol] for symbol in size.free_symbols}
    least = int(size.subs({symbol: max(1, each.lower) for symbol, each in bounds.items()}))
    if any(float(each.upper) == math.inf for each in bounds.values()):
        return SizeRange(least, None)
    return SizeRange(least, int(size.subs({s: each.upper for s, each in bounds.items()})))
