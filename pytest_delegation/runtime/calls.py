"""What a runner is given, what it saw of each call, and how a call can fail."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ..errors import ToolError
from ..findings import Findings

if TYPE_CHECKING:
    from ..graphs.bpte import Vector
    from ..graphs.pte import File

Array = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Call:
    outputs: list[Any]
    # Each 8- or 16-bit value that the program computed, in all the shapes and dim orders that
    # the program moved it into. None from a runner that cannot look inside.
    activations: Sequence[Sequence[Array]] | None = None
    # The buffers that the program updates, by name, from a runner that can look inside.
    buffers_before: Mapping[str, Any] | None = None
    buffers_after: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Serialized:
    """The file that would ship, with all that is known of it before it is run."""

    pte: bytes
    findings: Findings
    ptds: Sequence[bytes] = ()

    def opened(self) -> Finished:
        # It imports ExecuTorch, which a run that finds everything in the cache never needs.
        from ..graphs.pte import open_file

        return Finished("model.pte", self.pte, partial(open_file, self.pte, self.ptds), self.ptds)


# The name of a method, and its flat list of inputs.
MethodCall = tuple[str, list[Any]]
# It loads a program once, and makes each call in turn.
Runner = Callable[[Serialized, list[MethodCall]], list[Call]]


# The formats' identifiers, without their version digits.
PTE, BUNDLED_PTE = b"ET", b"BP"


@dataclass(frozen=True)
class ModelDigest:
    sha256: str
    # Another torch may export other ops, and another CPU compute a table with other last digits.
    platform: str


@dataclass(frozen=True)
class Finished:
    """A finished program, opened from whichever form it came in."""

    # The file's name, or the class of the manager.
    name: str
    pte: bytes
    # It is called on first use. A run that finds the program in the cache never parses it.
    parse: Callable[[], File]
    ptds: Sequence[bytes] = ()
    # By method, the graph that was serialized. A file has none.
    graphs: Mapping[str, Any] = field(default_factory=dict)
    # Only a `.bpte` has them.
    vectors: Sequence[Vector] = ()
    path: Path | None = None
    # That of the model which it was made from, if it lies in a bundle whose manifest has one.
    made_from: ModelDigest | None = None

    @cached_property
    def file(self) -> File:
        return self.parse()


class RunsMethods(Protocol):
    """A finished program on the host. `HostProgram` in backends/ is the one."""

    runner: str

    @property
    def npu_operations(self) -> int: ...

    def reset(self) -> None: ...

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]: ...


class NotRunnable(ToolError):
    """The program needs something that the host lacks. The text names that."""

    def __init__(self, need: str) -> None:
        super().__init__(need, transient=False)


class KernelFailed(NotRunnable):
    """It may run on another input."""


class RunFailed(ToolError):
    """The program itself went wrong. Unless that `is_certain`, its input may be to blame."""

    def __init__(self, problem: str, *, is_certain: bool = False) -> None:
        super().__init__(problem, transient=False)
        self.is_certain = is_certain
