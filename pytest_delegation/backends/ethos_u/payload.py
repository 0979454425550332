"""What a delegate's payload states and needs. `arm_vela.py` in ExecuTorch writes the format."""

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from ...core.errors import DamagedProgram, MissingData
from ...core.findings import Culprit, DelegateMemory, DeviceFault, Estimates, Place, ProgramTensor
from ...core.warning_codes import CaseWarning, WarningCode
from ...execute.npu.errors import ProgramFault
from ...execute.npu.interpreter import NpuProgram, Slot
from ...execute.npu.stream import unwrapped
from ..roles import Delegate, Operand
from ..target import executorch_release
from .board import Flags, flags_of
from .vela_config import read_placement

_DELEGATE = "delegate.EthosUBackend"
# A block's name, its length, and whether its data is stored outside the `.pte`.
_HEADER = struct.Struct("<16sI?11x")
_ALIGNMENT = 16
_NEEDED_BLOCKS = {b"cmd_data", b"weight_data", b"scratch_size", b"inputs", b"outputs"}
# After a count, each entry has six dims, the size of an element, an offset and a region.
_COUNT_SIZE = 4
_ENTRY = struct.Struct("<9i")


@dataclass(frozen=True)
class Sizes:
    scratch: int
    state: int
    # None if they are stored outside the `.pte`.
    weights: int | None


@dataclass(frozen=True)
class TableEntry:
    """An input or output, as the NPU's commands take or give it."""

    shape: tuple[int, ...]
    element_size: int
    offset: int
    region: int

    @property
    def slot(self) -> Slot:
        return Slot(self.region, self.offset, math.prod(self.shape) * self.element_size)


def read_sizes(payload: bytes) -> Sizes:
    blocks = _read_blocks(payload)
    weights = blocks[b"weight_data"]
    return Sizes(
        scratch=int.from_bytes(blocks[b"scratch_size"] or b"", "little"),
        state=int.from_bytes(blocks.get(b"persistent_size") or b"", "little"),
        # Where there are no weights, Vela writes a single byte.
        weights=None if weights is None else len(weights) * (len(weights) > 1),
    )


def read_tables(payload: bytes) -> tuple[list[TableEntry], list[TableEntry]]:
    """The payload's table of inputs, and its table of outputs."""
    blocks = _read_blocks(payload)
    return _table(blocks[b"inputs"] or b""), _table(blocks[b"outputs"] or b"")


def read_program(payload: bytes, named_data: Mapping[str, bytes]) -> tuple[NpuProgram, bytes]:
    """What the NPU runs, and the state that it starts with."""
    blocks = {name: block or b"" for name, block in _read_blocks(payload, named_data).items()}
    takes, gives = read_tables(payload)
    sizes = read_sizes(payload)
    program = NpuProgram(
        commands=blocks[b"cmd_data"],
        weights=blocks[b"weight_data"],
        scratch_size=sizes.scratch,
        inputs=tuple(entry.slot for entry in takes),
        outputs=tuple(entry.slot for entry in gives),
    )
    return program, blocks.get(b"persistent_init", b"").ljust(sizes.state, b"\0")


def _table(block: bytes) -> list[TableEntry]:
    size = int.from_bytes(block[:_COUNT_SIZE], "little") * _ENTRY.size
    if len(block) < _COUNT_SIZE + size:
        raise DamagedProgram("a table of an Ethos-U delegate is shorter than it says")
    return [
        TableEntry(tuple(shape), element_size, offset, region)
        for *shape, element_size, offset, region in _ENTRY.iter_unpack(block[_COUNT_SIZE:][:size])
    ]


def _read_blocks(
    payload: bytes, named_data: Mapping[str, bytes] | None = None
) -> dict[bytes, bytes | None]:
    """An external block holds a key of `named_data`. Without that, it is None."""
    blocks: dict[bytes, bytes | None] = {}
    position = 0
    while b"vela_end_stream" not in blocks:
        if position + _HEADER.size > len(payload):
            raise DamagedProgram("the payload of an Ethos-U delegate ends too soon")
        name, length, is_external = _HEADER.unpack_from(payload, position)
        position += _HEADER.size
        content: bytes | None = payload[position : position + length]
        if is_external:
            content = _external(payload[position : position + length], named_data)
        blocks[name.rstrip(b"\0")] = content
        position += length + -length % _ALIGNMENT
    if not blocks.keys() >= _NEEDED_BLOCKS:
        raise DamagedProgram("the payload of an Ethos-U delegate lacks a block")
    return blocks


def _external(key: bytes, named_data: Mapping[str, bytes] | None) -> bytes | None:
    if named_data is None:
        return None
    if (content := named_data.get(key.decode(errors="replace"))) is None:
        raise MissingData("An Ethos-U delegate has a block that is in no .pte or .ptd file.")
    return content


def faults_of_header(
    payload: bytes, named_data: Mapping[str, bytes], npu: str
) -> list[DeviceFault]:
    """What the driver refuses. It goes by the commands' config word, not by a compile spec."""
    commands = _read_blocks(payload)[b"cmd_data"]
    # Without its `.ptd` file, the program cannot be run either, and gets no verdict for that.
    with suppress(MissingData):
        commands = commands or _read_blocks(payload, named_data)[b"cmd_data"]
    if commands is None:
        return []
    try:
        made_for = unwrapped(commands)[0].name
    except ProgramFault as error:
        problem = f"the delegate {error}"
        return [DeviceFault(op=_DELEGATE, kind="interface", problem=problem, culprit="file")]
    problem = (
        f"its commands are for an {made_for}, so the driver of an {npu} refuses them with "
        '"NPU config mismatch"\n'
        "An [architecture] section in the Vela ini file overrides the target. Remove that section"
    )
    return [] if made_for == npu else [DeviceFault(op=_DELEGATE, kind="core", problem=problem)]


# Hold the tensors of a delegate's call against the tables in its payload. The runtime binds them by
# position, and copies their bytes as they lie. It checks neither the counts nor the regions, and
# the TOSA reference model never sees the tables.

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
        DeviceFault(**vars(place), kind="interface", problem=problem, culprit=culprit)
        for place, problem, culprit in found
    ]


def why_not_bound(payload: bytes, tensors: Sequence[ProgramTensor | None]) -> str | None:
    """Why the runtime could not copy a call's tensors: its inputs, and then its outputs."""
    takes, gives = read_tables(payload)
    if len(tensors) != len(takes) + len(gives):
        counts = f"{len(tensors)} tensors, and its commands have {len(takes) + len(gives)}"
        return f"A call of the NPU has {counts}."
    sides: list[Side] = ["input" if n < len(takes) else "output" for n in range(len(tensors))]
    for side, tensor, entry in zip(sides, tensors, [*takes, *gives], strict=True):
        if why := _misfit(side, tensor, entry):
            return f"An {side} of the NPU {why}."
    return None


def _problems(
    side: Side, operands: Sequence[Operand], table: Sequence[TableEntry], npu: str
) -> Iterator[tuple[Place, str, Culprit]]:
    if len(operands) != len(table):
        yield from ((place, why, "vela") for place, why in _wrong_count(side, operands, table))
        return
    for operand, entry in zip(operands, table, strict=True):
        if why := _misfit(side, operand.tensor, entry):
            yield operand.place, f"{_described(operand)} {why}", "executorch"
        elif why := _wrong_region(side, entry, npu):
            yield operand.place, f"{_described(operand)} {why}", "settings"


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
        yield (operands[0].place if operands else Place(op=_DELEGATE)), counts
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


# The memory that the Ethos-U delegates of a serialized program need.


# What Arm's `aot_arm_compiler` allows a U55 with these settings, unless it is told otherwise.
_DEFAULT_SCRATCH_LIMIT = 2 * 2**20
_DEFAULT_U55 = {
    "--config": "Arm/vela.ini",
    "--system-config": "Ethos_U55_High_End_Embedded",
    "--memory-mode": "Shared_Sram",
}


def memory_of(
    delegates: Sequence[Delegate], estimates: Estimates | None, ini_of: Callable[[Flags], Path]
) -> DelegateMemory:
    """Delegates run one after another, so they share the scratch arena and the cache."""
    sizes = [read_sizes(each.payload) for each in delegates]
    weights = [each.weights for each in sizes]
    settings = [flags_of(each.compile_specs) for each in delegates]
    placements = [read_placement(ini_of(flags), flags) for flags in settings]
    in_sram = [
        None if place is None else size if place.weights_in_sram else 0
        for place, size in zip(placements, weights, strict=True)
    ]
    cache: int | None = 0
    if any(place is None or place.has_cache for place in placements):
        # Only Vela says how much of the cache is used. It is all the SRAM that the NPU then needs.
        cache = estimates.sram_bytes if estimates and all(placements) else None
    return DelegateMemory(
        scratch_bytes=max((each.scratch for each in sizes), default=0),
        cache_bytes=cache,
        state_bytes=sum(each.state for each in sizes),
        weight_bytes=_total(weights),
        sram_weight_bytes=_total(in_sram),
    )


def _total(sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else sum(filter(None, sizes))


def default_limit_warnings(delegates: Sequence[Delegate]) -> list[CaseWarning]:
    scratch = max((read_sizes(d.payload).scratch for d in delegates if _is_limited(d)), default=0)
    if scratch <= _DEFAULT_SCRATCH_LIMIT:
        return []
    warning = WarningCode.LARGE_SCRATCH.saying(
        f"The NPU needs {scratch:,} bytes of scratch memory. Arm's compiler refuses more than "
        f"{_DEFAULT_SCRATCH_LIMIT:,} for a U55 with default settings, and its runner has no more. "
        "Shrink the activations, or say what your board has with EthosU(..., max_scratch_size=...)."
    )
    return [warning]


def _is_limited(delegate: Delegate) -> bool:
    flags = flags_of(delegate.compile_specs)
    has_own_limit = any(spec.key == "max_scratch_size" for spec in delegate.compile_specs)
    is_u55 = "u55" in flags.get("--accelerator-config", "")
    return is_u55 and _DEFAULT_U55.items() <= flags.items() and not has_own_limit
