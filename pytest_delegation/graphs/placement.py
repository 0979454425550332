"""What a target says of each step of a lowered program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from ..records.result import DeviceFault, FaultKind, Place, ProgramTensor
from .conversions import DEQUANTIZE_OPS, QUANTIZE_OPS
from .memory_order import all_lie_alike, described_orders, is_same_memory

_SIZE_READERS = ("aten.sym_size", "aten.sym_numel", "aten.sym_stride")
# As a graph names them, and then as a `.pte` does.
_SCALAR_OPS = (
    *("operator.", "math.", "builtins.", "torch.sym_", "aten.sym_", "aten._assert_scalar"),
    "executorch_prim.",
)


@dataclass(frozen=True)
class Step:
    """An op outside the delegates."""

    op: str
    # Those that it reads, and then those that it writes.
    tensors: Sequence[ProgramTensor]
    # A view for which the runtime calls no kernel: it gives the same memory another shape.
    is_alias: bool = False
    # These two are known only in a serialized program. Both go by the op's schema: its arguments
    # as plain values and `ProgramTensor`s, and the bytes of those that are constant tensors.
    arguments: Sequence[Any] = ()
    constants: Mapping[int, bytes] = field(default_factory=dict)

    @property
    def is_about_sizes(self) -> bool:
        """It reads a size, or works on plain numbers. The runtime does that for any backend."""
        return self.op.startswith(_SIZE_READERS) or (
            self.op.startswith(_SCALAR_OPS) and not self.tensors
        )


@dataclass(frozen=True)
class Role:
    # A fallback, an optimized kernel of the target, a mere move of data, or work on sizes.
    kind: Literal["op", "kernel", "move", "sizes"] = "op"
    # Why it falls back, or why it cannot work.
    remark: str | None = None
    # Set if it cannot work, so that `allow` does not excuse it.
    fault: FaultKind | None = None


class Delegate(NamedTuple):
    backend_id: str
    compile_specs: Sequence[Any]
    payload: bytes


@dataclass(frozen=True, kw_only=True)
class Operand:
    """An input or output of a delegate's call."""

    tensor: ProgramTensor | None
    # Such as "output 1" if the program returns it, and else "output 0 of delegate 2".
    name: str
    # The op that computes an output, or the first that reads an input.
    place: Place
    # Ops of the delegate read it. For an output, that is known only with the graph.
    is_read_inside: bool = False


class Placement(Protocol):
    def why_foreign(self, backend_id: str, compile_specs: Sequence[Any]) -> str | None: ...

    def role_of(self, step: Step) -> Role: ...

    def faults_of_call(
        self, delegate: Delegate, inputs: Sequence[Operand], outputs: Sequence[Operand]
    ) -> list[DeviceFault]: ...


def role_on(target: Placement, step: Step) -> Role:
    """What holds on every target, and then what this one says."""
    if step.is_about_sizes:
        return Role("sizes")
    if (
        step.is_alias
        and len(step.tensors) > 1
        and not is_same_memory(step.tensors[0], step.tensors[-1])
    ):
        scrambled = (
            "the runtime only gives its input's memory another shape, which scrambles a tensor in "
            f"{described_orders(step.tensors[:1])}"
        )
        return Role("op", target.role_of(step).remark or scrambled, fault="layout")
    if step.op.startswith(QUANTIZE_OPS + DEQUANTIZE_OPS) and not all_lie_alike(step.tensors):
        flat = (
            "its kernel is one flat loop over memory, so it scrambles tensors in "
            f"{described_orders(step.tensors)}"
        )
        return Role("op", flat, fault="layout")
    return target.role_of(step)
