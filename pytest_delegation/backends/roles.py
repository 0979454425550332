"""What a target says of each step of a lowered program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from ..core.findings import (
    DEQUANTIZE_OPS,
    QUANTIZE_OPS,
    Cause,
    DeviceFault,
    FaultKind,
    Place,
    ProgramTensor,
)

_SIZE_READERS = ("aten.sym_size", "aten.sym_numel", "aten.sym_stride")
# The first are their names in a graph, and the last is that in a `.pte`.
_SCALAR_OPS = (
    *("operator.", "math.", "builtins.", "torch.sym_", "aten.sym_", "aten._assert_scalar"),
    "executorch_prim.",
)


@dataclass(frozen=True)
class Step:
    """An op outside the delegates."""

    op: str
    # The tensors that it reads, and then those that it writes.
    tensors: Sequence[ProgramTensor]
    # A view for which the runtime calls no kernel: it gives the same memory another shape.
    is_alias: bool = False
    # Only a serialized program has the next two. They go by the op's schema: its arguments
    # as plain values and `ProgramTensor`s, and the bytes of those that are constant tensors.
    arguments: Sequence[Any] = ()
    constants: Mapping[int, bytes] = field(default_factory=dict)

    @property
    def is_about_sizes(self) -> bool:
        """Whether the op reads a size or works on numbers, as any backend's runtime can."""
        return self.op.startswith(_SIZE_READERS) or (
            self.op.startswith(_SCALAR_OPS) and not self.tensors
        )


@dataclass(frozen=True)
class Role:
    # A fallback, an optimized kernel of the target, a mere move of data, or work on sizes.
    kind: Literal["op", "kernel", "move", "sizes"] = "op"
    # Why the step falls back, or why it cannot work.
    remark: str | None = None
    # Set if it cannot work, so that `allow` does not excuse it.
    fault: FaultKind | None = None
    cause: Cause | None = None


class Delegate(NamedTuple):
    backend_id: str
    compile_specs: Sequence[Any]
    payload: bytes


def delegate_in(program: Any, delegate: Any) -> Delegate:
    payload = bytes(program.backend_delegate_data[delegate.processed.index].data)
    return Delegate(delegate.id, delegate.compile_specs, payload)


@dataclass(frozen=True, kw_only=True)
class Operand:
    """An input or output of a delegate's call."""

    tensor: ProgramTensor | None
    # "output 1" if the program returns the tensor, and else "output 0 of delegate 2".
    name: str
    # The op that computes an output, or the first that reads an input.
    place: Place
    # Ops of the delegate read it. For an output, that is known only with the graph.
    is_read_inside: bool = False


class Placement(Protocol):
    """The part of a `Target` that says whose a delegate is."""

    def why_foreign(self, backend_id: str, compile_specs: Sequence[Any]) -> str | None: ...


class ChecksSteps:
    """A capability of a target: it knows more about a program's steps than holds on any target."""

    def role_of(self, step: Step) -> Role:
        """By default, whatever is outside the delegates falls back."""
        return Role()

    def faults_of_call(
        self,
        delegate: Delegate,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        named_data: Mapping[str, bytes],
    ) -> list[DeviceFault]:
        """Where one of its own delegates does not fit the device, or its call's tensors."""
        return []


def checks_of(target: Placement) -> ChecksSteps:
    return target if isinstance(target, ChecksSteps) else ChecksSteps()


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
        return Role("op", checks_of(target).role_of(step).remark or scrambled, fault="layout")
    if step.op.startswith(QUANTIZE_OPS + DEQUANTIZE_OPS) and not all_lie_alike(step.tensors):
        flat = (
            "its kernel is one flat loop over memory, so it scrambles tensors in "
            f"{described_orders(step.tensors)}"
        )
        return Role("op", flat, fault="layout")
    return checks_of(target).role_of(step)


# How a tensor's elements lie in memory. The place of a dim of size 1 changes nothing about it.

CHANNELS_LAST = (0, 2, 3, 1)


def lies_as(tensor: ProgramTensor, dim_order: Sequence[int]) -> bool:
    """Whether its elements are in memory as that dim order would have them."""
    if len(dim_order) != len(tensor.shape):
        return False
    own, other = (
        [d for d in order if tensor.shape[d] != 1] for order in (tensor.dim_order, dim_order)
    )
    return own == other


def is_row_major(tensor: ProgramTensor) -> bool:
    return lies_as(tensor, range(len(tensor.shape)))


def all_lie_alike(tensors: Sequence[ProgramTensor]) -> bool:
    """Whether those with the shape of the last also have its order."""
    result = tensors[-1]
    return all(lies_as(each, result.dim_order) for each in tensors if each.shape == result.shape)


def is_same_memory(tensor: ProgramTensor, view: ProgramTensor) -> bool:
    """Whether the tensor's memory, as it lies, is that of its view."""
    both = (tensor, view)
    keeps_channels = tensor.shape[:2] == view.shape[:2]
    are_images = all(lies_as(each, CHANNELS_LAST) for each in both)
    return all(map(is_row_major, both)) or (keeps_channels and are_images)


def described_orders(tensors: Sequence[ProgramTensor]) -> str:
    """`dim order (0, 2, 3, 1)`. Vectors have just one, and are left out."""
    orders = dict.fromkeys(each.dim_order for each in tensors if len(each.shape) > 1)
    return f"dim order{'s' if len(orders) > 1 else ''} {' and '.join(map(str, orders))}"
