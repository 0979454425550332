"""Hold the tensors of a delegate's call against the tables in its payload.

The runtime binds them by position, and copies their bytes as they lie. It checks neither the counts
nor the regions, and the TOSA reference model never sees the tables.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import torch

from ...graphs.placement import Operand
from ...records.result import DeviceFault, Place, ProgramTensor
from ..requirements import executorch_release
from .payload import TableEntry, read_tables

Side = Literal["input", "output"]

_SCRATCH_REGION = 1
# What `--separate-io-regions` uses. Only Linux supplies them, and only for a U85.
_SEPARATE_REGIONS = {"input": 3, "output": 4}
_INPUT_DTYPES = ("int32", "int16", "int8", "bool")
_WHY_DROPPED = {
    "input": "Vela drops an input whose values it does not need, as for zeros_like",
    "output": "Vela can drop an output that later layers also read",
}


def faults_of_call(
    payload: bytes, inputs: Sequence[Operand], outputs: Sequence[Operand], npu: str
) -> list[DeviceFault]:
    takes, gives = read_tables(payload)
    found = [*_problems("input", inputs, takes, npu), *_problems("output", outputs, gives, npu)]
    return [
        DeviceFault(**vars(place), kind="interface", problem=problem) for place, problem in found
    ]


def _problems(
    side: Side, operands: Sequence[Operand], table: Sequence[TableEntry], npu: str
) -> Iterator[tuple[Place, str]]:
    if len(operands) != len(table):
        yield from _wrong_count(side, operands, table)
        return
    for operand, entry in zip(operands, table, strict=True):
        if why := _misfit(side, operand.tensor, entry) or _wrong_region(side, entry, npu):
            yield operand.place, f"{_described(operand)} {why}"


def _misfit(side: Side, tensor: ProgramTensor | None, entry: TableEntry) -> str | None:
    if tensor is None:
        return "is no tensor, and the runtime passes only tensors to the NPU"
    dtypes = _INPUT_DTYPES if executorch_release() <= (1, 1) else (*_INPUT_DTYPES, "uint8")
    if side == "input" and tensor.dtype not in dtypes:
        return f"has a dtype that the runtime refuses. It takes {', '.join(dtypes)}"
    if (size := getattr(torch, tensor.dtype).itemsize) != entry.element_size:
        return (
            f"has {size}-byte elements, and the NPU's commands have {entry.element_size}-byte "
            "ones. The runtime does not cast"
        )
    elements, in_table = math.prod(tensor.shape), math.prod(entry.shape)
    if elements != in_table and not (side == "output" and _has_longer_rows(entry, tensor)):
        return f"has {elements:,} elements, and the NPU's commands have {in_table:,}"
    return None


def _has_longer_rows(entry: TableEntry, tensor: ProgramTensor) -> bool:
    """The runtime cuts each row of such an output."""
    *outer, row = [1, *(tensor.shape[dim] for dim in tensor.dim_order)]
    return math.prod(outer) == math.prod(entry.shape[:-1]) and row < entry.shape[-1]


def _wrong_region(side: Side, entry: TableEntry, npu: str) -> str | None:
    is_separate = entry.region == _SEPARATE_REGIONS[side]
    if entry.region == _SCRATCH_REGION or (is_separate and "u85" in npu):
        return None
    problem = f"is in the NPU's region {entry.region}, and the runtime puts it in region 1"
    advice = "Drop --separate-io-regions, which is for Linux on an Ethos-U85"
    return f"{problem}\n{advice}" if is_separate else problem


def _wrong_count(
    side: Side, operands: Sequence[Operand], table: Sequence[TableEntry]
) -> Iterator[tuple[Place, str]]:
    counts = (
        f"The call has {len(operands)} {side}{'' if len(operands) == 1 else 's'}, and the commands "
        f"have {len(table)}. The runtime binds them by position, so data would go astray"
    )
    lost = len(operands) - len(table)
    # A table has no names. So a tensor is a suspect if the others can account for the whole table.
    suspects = [
        operand
        for position, operand in enumerate(operands)
        if _can_fill(side, [*operands[:position], *operands[position + 1 :]], table)
    ]
    if not suspects:
        yield (operands[0].place if operands else Place(op="delegate.EthosUBackend")), counts
        return
    read_inside = [operand for operand in suspects if operand.is_read_inside]
    suspects = read_inside if len(read_inside) >= lost else suspects
    verb = "is" if len(suspects) <= lost else "may be"
    for operand in suspects:
        missing = f"{_described(operand)} {verb} missing from the NPU's commands"
        yield operand.place, f"{missing}: {_WHY_DROPPED[side]}\n{counts}"


def _can_fill(side: Side, operands: Sequence[Operand], table: Sequence[TableEntry]) -> bool:
    """Whether some of them, in their order, fit the table's entries."""
    left = iter(operands)
    return all(any(not _misfit(side, each.tensor, entry) for each in left) for entry in table)


def _described(operand: Operand) -> str:
    tensor = operand.tensor
    return f"{operand.name}, {tensor.dtype} {tensor.shape}," if tensor else operand.name
