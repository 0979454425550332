"""What the command is asked to check: a file, or a function in one."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ..errors import DelegationSetupError


@dataclass(frozen=True)
class ModelSource:
    """The command's MODEL. Telling its kind needs no torch, so a slip is refused at once."""

    file: Path
    # Only a `.py` file has one, unless it is written for Arm's compiler.
    function: str = ""

    @classmethod
    def parse(cls, text: str) -> ModelSource:
        file, _, function = text.rpartition(":")
        # Colons in a row, because pytest writes them so.
        file = file.rstrip(":")
        return cls(Path(file), function) if file.endswith(".py") else cls(Path(text))

    @property
    def kind(self) -> str:
        suffix = self.file.suffix.lower()
        return ".pte" if suffix == ".bpte" else suffix

    def require_usable(self) -> None:
        require_readable(self.file)
        if self.kind not in (".py", ".pt2", ".pte"):
            raise DelegationSetupError(
                f"{self.file} is not a .pt2, a .pte or a file.py:function. For a checkpoint, "
                "write a function that loads it and returns (model, inputs)."
            )


def require_readable(file: Path) -> None:
    try:
        file.open("rb").close()
    except OSError as error:
        raise DelegationSetupError(f"Cannot read {file}: {error.strerror}.") from None
