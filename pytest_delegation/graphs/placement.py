"""What a target says of each step of a lowered program."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from ..records.result import ProgramTensor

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
    # Why it falls back, or what to warn of if it does not.
    remark: str | None = None


class Placement(Protocol):
    def why_foreign(self, backend_id: str, compile_specs: Sequence[Any]) -> str | None: ...

    def role_of(self, step: Step) -> Role: ...


def role_on(target: Placement, step: Step) -> Role:
    return Role("sizes") if step.is_about_sizes else target.role_of(step)
