"""Run a compiled program once: place its inputs, follow its commands, and take its outputs."""

import math
import os
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from .convolution import convolve
from .dma import transfer
from .elementwise import elementwise
from .errors import CannotRun, ProgramFault, Symptom
from .feature_maps import output_shape, read_input, write_output
from .limits import broken_limits, overflow
from .memory import (
    FAST_SCRATCH,
    INPUTS,
    INTERNAL,
    OUTPUTS,
    SCRATCH,
    STATE,
    WEIGHTS,
    Array,
    Block,
    Footprint,
    Memory,
)
from .output import activated, with_output_scale
from .pooling import pool
from .races import Pipeline
from .resize import resize
from .stream import KERNELS, Operation, Stream, read_stream
from .weights import Weights

# Where the stream does not say how much fast scratch memory it has. Untouched, it costs nothing.
_AMPLE_FAST_SCRATCH = 2**28
# Regions begin and end at multiples of this.
_ALIGNMENT = 16
# How many more operations than the stream has a loop may run.
_MOST_REPEATS = 200_000


class Slot(NamedTuple):
    """Where an input or an output lies. Its size is in bytes."""

    region: int
    address: int
    size: int


@dataclass(frozen=True)
class NpuProgram:
    commands: bytes
    weights: bytes
    scratch_size: int
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]

    @classmethod
    def from_vela(cls, path: str | os.PathLike[str]) -> "NpuProgram":
        """Read the `.npz` file that Vela writes with `--output-format=raw`."""
        with np.load(path) as file:

            def slots(side: str) -> tuple[Slot, ...]:
                columns = (
                    file[f"{side}_{key}"] for key in ("region", "offset", "shape", "elem_size")
                )
                return tuple(
                    Slot(int(region), int(address), int(math.prod(shape) * element_size))
                    for region, address, shape, element_size in zip(*columns, strict=True)
                )

            commands, weights = file["cmd_data"].tobytes(), file["weight_data"].tobytes()
            return cls(
                commands, weights, int(file["scratch_size"]), slots("input"), slots("output")
            )


@dataclass(frozen=True)
class Outcome:
    """With a `fault` or an `unknown`, the outputs are missing or worth nothing."""

    outputs: list[bytes] = field(default_factory=list)
    state: bytes = b""
    # How many operations computed something. Copies by DMA do not count.
    operations: int = 0
    # A sentence on what the commands did that cannot be right.
    fault: str | None = None
    symptom: Symptom | None = None
    # The offset of the command that did it, if it was one command.
    fault_at: int | None = None
    # What the commands use that is not written here.
    unknown: str | None = None
    # If they were asked for: each operation's offset, and the elements that it wrote.
    results: list[tuple[int, Array]] = field(default_factory=list)


def run(
    program: NpuProgram, inputs: Sequence[bytes], state: bytes = b"", keeps_results: bool = False
) -> Outcome:
    """`state` is what the last call left in its region. Damaged weights can end the process."""
    first = _Run(program, inputs, state, keeps_results=keeps_results, inverts_noise=False)
    outcome = first.finish()
    if outcome.fault or outcome.unknown or not first.has_read_noise:
        return outcome
    again = _Run(program, inputs, state, keeps_results=False, inverts_noise=True).finish()
    if (again.outputs, again.state) == (outcome.outputs, outcome.state):
        return outcome
    return replace(outcome, fault="The result depends on memory that nothing has written.")


def weights_of(program: NpuProgram, state: bytes) -> list[Array]:
    """The weights of its convolutions, in their order. Only a run shows where they lie."""
    run(program, [bytes(slot.size) for slot in program.inputs], state)
    return _loaded(program).weights.decoded


@dataclass
class _Loaded:
    stream: Stream
    weights: Weights
    # A run has shown that it keeps the hardware's rules, and no other input can change that.
    keeps_rules: bool = False


@lru_cache(maxsize=8)
def _loaded(program: NpuProgram) -> _Loaded:
    return _Loaded(read_stream(program.commands), Weights())


def _with_fault(outcome: Outcome, op: Operation | None, error: ProgramFault) -> Outcome:
    subject = f"The NPU's {op.name} command at {op.offset:#x}" if op else "The program"
    at = op.offset if op else None
    return replace(outcome, fault=f"{subject} {error}.", symptom=error.symptom, fault_at=at)


def _depends_on_values(op: Operation) -> bool:
    """Whether the input decides which operations run, or which memory they touch."""
    return op.name == "BRANCH" or "DMA0_IDX" in op.registers


class _Run:
    def __init__(
        self,
        program: NpuProgram,
        inputs: Sequence[bytes],
        state: bytes,
        *,
        keeps_results: bool,
        inverts_noise: bool,
    ) -> None:
        self.has_read_noise = False
        self._program, self._inputs, self._state = program, inputs, state
        self._keeps_results, self._inverts_noise = keeps_results, inverts_noise
        self._results: list[tuple[int, Array]] = []
        self._count = 0
        self._current: Operation | None = None
        # What a U85 has added up and not yet written.
        self._accumulators = np.empty(0, np.int64)
        # Whether the last element that was computed is not zero. A branch can depend on it.
        self._result_flag = False
        # The first rule of the hardware that was broken. The run goes on, as if it were not.
        self._broken: tuple[Operation, ProgramFault] | None = None

    def finish(self) -> Outcome:
        try:
            loaded = _loaded(self._program)
            memory = self._memory_for(loaded.stream)
            self._follow(loaded, memory)
            slots = [*self._program.outputs, Slot(STATE, 0, len(self._state))]
            *outputs, state = (memory.read(Block.of_bytes(*slot)).tobytes() for slot in slots)
        except CannotRun as error:
            return Outcome(unknown=str(error))
        except ProgramFault as error:
            return _with_fault(
                Outcome(operations=self._count, results=self._results), self._current, error
            )
        self.has_read_noise = bool(memory.noisy_reads)
        outcome = Outcome(outputs, state, self._count, results=self._results)
        if self._broken:
            return _with_fault(outcome, *self._broken)
        loaded.keeps_rules = not any(map(_depends_on_values, loaded.stream.operations))
        return outcome

    def _memory_for(self, stream: Stream) -> Memory:
        program = self._program
        sizes = {
            WEIGHTS: len(program.weights),
            SCRATCH: program.scratch_size,
            FAST_SCRATCH: stream.fast_scratch_size or _AMPLE_FAST_SCRATCH,
            STATE: len(self._state),
            INTERNAL: stream.npu.internal_ram_size,
        }
        for region, address, size in (*program.inputs, *program.outputs):
            if region in (INPUTS, OUTPUTS):
                sizes[region] = max(sizes.get(region, 0), address + size)
        sizes = {region: size + -size % _ALIGNMENT for region, size in sizes.items()}
        memory = Memory(sizes, inverts_noise=self._inverts_noise)
        memory.load(WEIGHTS, 0, program.weights)
        memory.load(STATE, 0, self._state)
        for slot, content in zip(program.inputs, self._inputs, strict=True):
            memory.load(slot.region, slot.address, content)
        return memory

    def _follow(self, loaded: _Loaded, memory: Memory) -> None:
        operations, position = loaded.stream.operations, 0
        pipeline = Pipeline(loaded.stream.npu, memory)
        for _ in range(len(operations) + _MOST_REPEATS):
            if position == len(operations):
                self._current = None
                raise ProgramFault("has no STOP at the end of its commands")
            op = self._current = operations[position]
            position += 1
            if op.name == "STOP":
                self._current = None
                return
            memory.footprint = Footprint()
            if op.name == "DMA_START":
                transfer(op, memory)
            elif op.name == "BRANCH":
                if op.choice("BRANCH", "branch_cond") == "ALWAYS" or self._result_flag:
                    target = op.number("BRANCH", "branch_target")
                    position = bisect_left(operations, target, key=lambda each: each.offset)
            elif op.name in KERNELS:
                self._compute(op, memory, loaded.weights)
            if not (loaded.keeps_rules or self._broken):
                used = memory.footprint
                self._note(op, next(chain(broken_limits(op, used), pipeline.races(op, used)), None))
        raise CannotRun(f"a loop of more than {_MOST_REPEATS:,} operations")

    def _note(self, op: Operation, broken: ProgramFault | None) -> None:
        if broken and not self._broken:
            self._broken = op, broken

    def _compute(self, op: Operation, memory: Memory, weights: Weights) -> None:
        self._count += 1
        if op.name == "ELEMENTWISE":
            values = elementwise(op, memory)
        elif op.name == "RESIZE":
            values = with_output_scale(op, memory, resize(op, memory))
        else:
            sums = pool(op, memory) if op.name == "POOL" else convolve(op, memory, weights)
            if op.npu.is_u85:
                sums = self._accumulators = self._on_top_of_earlier_ones(op, memory, sums)
            self._note(op, overflow(op, sums))
            if op.npu.is_u85 and op.choice("ACC_FORMAT", "acc_output") == "DISABLE":
                return
            values = with_output_scale(op, memory, sums)
        elements = activated(op, memory, values)
        write_output(op, memory, elements)
        self._result_flag = bool(elements[-1, -1, -1])
        if self._keeps_results:
            self._results.append((op.offset, elements))

    def _on_top_of_earlier_ones(self, op: Operation, memory: Memory, sums: Array) -> Array:
        source = op.choice("ACC_FORMAT", "acc_input")
        if source == "RESET":
            return sums
        if op.name == "POOL" and (mode := op.choice("POOL", "mode")) not in ("SUM", "NONE"):
            raise CannotRun(f"a {mode} pool that starts from earlier accumulators")
        earlier = self._accumulators
        if source == "IFM2":
            earlier = read_input(op, memory, "IFM2", output_shape(op))
        if earlier.shape != sums.shape:
            raise ProgramFault("keeps accumulators of another shape", "lost_accumulators")
        total: Array = earlier + sums
        return total
