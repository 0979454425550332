"""The buffers that a serialized program has the runtime set aside, and its delegates."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from .pte import is_float


class Delegate(NamedTuple):
    backend_id: str
    compile_specs: Sequence[Any]
    payload: bytes


def delegates(program: Any) -> list[Delegate]:
    """Each once, however many calls share it."""
    by_index = {d.processed.index: d for plan in program.execution_plan for d in plan.delegates}
    return [
        Delegate(each.id, each.compile_specs, bytes(program.backend_delegate_data[index].data))
        for index, each in by_index.items()
    ]


def planned_bytes(program: Any) -> int:
    """Every method that is loaded gets buffers of its own. The format leaves entry 0 unused."""
    return sum(sum(plan.non_const_buffer_sizes[1:]) for plan in program.execution_plan)


def unplanned_io_bytes(program: Any) -> int:
    return sum(
        _size(tensor)
        for plan in program.execution_plan
        for tensor in _boundary(plan)
        if not tensor.allocation_info and not tensor.data_buffer_idx
    )


def float_io_bytes(program: Any) -> int:
    """An output may reuse the memory of an input, and such bytes count once."""
    total = 0
    for plan in program.execution_plan:
        ends: dict[int, int] = {}
        for buffer, start, size in sorted(
            (place.memory_id, place.memory_offset, _size(tensor))
            for tensor in _boundary(plan)
            if (place := tensor.allocation_info) and is_float(tensor)
        ):
            counted_up_to = max(start, ends.get(buffer, 0))
            ends[buffer] = max(counted_up_to, start + size)
            total += ends[buffer] - counted_up_to
    return total


def _boundary(plan: Any) -> Iterator[Any]:
    values = (plan.values[index].val for index in {*plan.inputs, *plan.outputs})
    return (value for value in values if isinstance(value, schema.Tensor))


def _size(tensor: Any) -> int:
    return int(math.prod(tensor.sizes) * get_scalar_type(tensor.scalar_type).itemsize)
