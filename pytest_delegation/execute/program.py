"""A serialized ExecuTorch program, whoever made it. Importing this loads no ExecuTorch."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.errors import DamagedProgram, DelegationSetupError
from ..upstream.blame import call_out
from .graphs.exported import programs_of

if TYPE_CHECKING:
    from .bpte import Vector
    from .pte import File

# The formats' identifiers, without their version digits.
PTE, BUNDLED_PTE = b"ET", b"BP"


@dataclass(frozen=True)
class ModelDigest:
    sha256: str
    # Another torch may export other ops, and another CPU compute a table with other last digits.
    platform: str


@dataclass(frozen=True)
class Program:
    # The file's name, or the class of the manager that it came in.
    name: str
    pte: bytes
    ptds: Sequence[bytes] = ()
    # By method, the graph that was serialized. A file has none.
    graphs: Mapping[str, Any] = field(default_factory=dict)
    # The test vectors of a `.bpte`.
    vectors: Sequence[Vector] = ()
    path: Path | None = None
    # The digest of its model, if the file lies in a bundle whose manifest has one.
    made_from: ModelDigest | None = None
    # What ExecuTorch serialized into `pte`, if that happened in this check.
    emitted: Any = None

    @classmethod
    def of_manager(cls, name: str, manager: Any) -> Program:
        """From an `ExecutorchProgramManager`."""
        with tempfile.TemporaryDirectory(prefix="delegation-") as folder:
            call_out(manager.write_tensor_data_to_file, folder)
            ptds = tuple(file.read_bytes() for file in sorted(Path(folder).iterdir()))
        return cls(name, manager.buffer, ptds, programs_of(manager))

    def as_files(self) -> dict[str, bytes]:
        """By name, as a bundle and the user's board get them."""
        weights = {f"weights_{n}.ptd": content for n, content in enumerate(self.ptds)}
        return {"model.pte": self.pte, **weights}

    @cached_property
    def file(self) -> File:
        """Parsed on first use, since a run that finds the program in the cache needs no parsing."""
        from .pte import open_file

        return open_file(self.pte, self.ptds)

    @cached_property
    def outline(self) -> File:
        """Like `file`, but maybe without the buffers' initial values. That can save the parsing."""
        from .pte import File, named_data_in

        return File(self.emitted, (), named_data_in(self.ptds)) if self.emitted else self.file


@contextmanager
def damage_refused(name: str | Path) -> Iterator[None]:
    try:
        yield
    except DamagedProgram as error:
        raise DelegationSetupError(
            f"{name} is a truncated or damaged .pte file, or one from another ExecuTorch "
            f"({error}). Export it again."
        ) from error


def manager_in(program: Any) -> Any:
    """The `EdgeProgramManager` or `ExecutorchProgramManager`, or None for anything else."""
    from executorch.exir import EdgeProgramManager, ExecutorchProgramManager

    if isinstance(program, EdgeProgramManager | ExecutorchProgramManager):
        return program
    from executorch.export import ExportSession

    if not isinstance(program, ExportSession):
        return None
    try:
        return program.get_executorch_program_manager()
    except RuntimeError as error:
        raise DelegationSetupError(
            f"The ExportSession holds no finished program: {error}"
        ) from None
