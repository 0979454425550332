"""The objects in which an export script holds its lowered program."""

from typing import Any

from executorch.exir import EdgeProgramManager, ExecutorchProgramManager

from ..records.errors import DelegationSetupError


def manager_in(program: Any) -> Any:
    """The `EdgeProgramManager` or `ExecutorchProgramManager`, or None for anything else."""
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
