"""Open a finished program in any of its forms. A lone `.pte` file needs no ExecuTorch for that."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.errors import DelegationSetupError, StageFailure
from ..execute.program import BUNDLED_PTE, PTE, Program, damage_refused, manager_in
from ..execute.runtime import to_executorch
from ..upstream.export_script import copy_of_edge
from ..upstream.output import muted
from .stage_errors import errors_blamed_on

_OWN_CONFIG = (
    "The program was serialized with the default config, since only that shows what the device "
    "runs. If it needs another, pass what your own to_executorch() returns."
)


def open_program(given: Any) -> Program:
    """Raises a `StageFailure` for an `EdgeProgramManager` that cannot be serialized."""
    if isinstance(given, str | os.PathLike):
        return _open_file(Path(given))
    with muted():
        if (manager := manager_in(given)) is None:
            raise DelegationSetupError(
                "A finished program is an EdgeProgramManager, an ExecutorchProgramManager, an "
                f"ExportSession or the path of a .pte, not {type(given).__name__}. "
                "For a model, use delegation.check."
            )
        return Program.of_manager(
            name_of(given), _serialized(manager) if is_edge(manager) else manager
        )


def open_or_refuse(given: Any) -> Program:
    try:
        return open_program(given)
    except StageFailure as failure:
        raise DelegationSetupError(failure.error.message) from failure


def name_of(given: Any) -> str:
    return Path(given).name if isinstance(given, str | os.PathLike) else type(given).__name__


def is_edge(given: Any) -> bool:
    """Whether the value is an `EdgeProgramManager`: lowered and not yet serialized."""
    return hasattr(given, "to_executorch")


def _serialized(edge: Any) -> Any:
    try:
        with errors_blamed_on("serialize", Path.cwd()):
            return to_executorch(copy_of_edge(edge))
    except StageFailure as failure:
        if failure.error.inconclusive:
            raise DelegationSetupError(failure.error.message) from failure
        error = replace(failure.error, message=f"{failure.error.message}\n{_OWN_CONFIG}")
        raise StageFailure(error) from failure


def _open_file(path: Path) -> Program:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DelegationSetupError(f"Cannot read the .pte file {path}: {error.strerror}.") from None
    if data[4:6] not in (PTE, BUNDLED_PTE):
        raise DelegationSetupError(
            f"{path} is not an ExecuTorch .pte file: it lacks the format's identifier. "
            "Write it from to_executorch().buffer; if Git LFS holds it, run git lfs pull."
        )
    program, ptds = Program(path.name, data, path=path), sorted(path.parent.glob("*.ptd"))
    if data[4:6] == PTE and not ptds:
        return program
    with muted(), damage_refused(path):
        from ..backends.on_host import lacks_data
        from ..execute.bpte import read_bpte

        if data[4:6] == BUNDLED_PTE:
            data, vectors = read_bpte(data)
            program = replace(program, pte=data, vectors=vectors)
        # A program does not name its `.ptd` files.
        if lacks_data(program.file):
            return replace(program, ptds=[each.read_bytes() for each in ptds])
    return program
