"""The file of an export script. Its last line shows whether it is still as it was written."""

import hashlib
import re
import uuid
from pathlib import Path

from ..core.errors import DelegationSetupError
from .files import refused_if_unwritable

_SEAL = "# pytest-delegation replaces this file only as long as it is unedited: "
_LONGEST_NAME = 80


def write_script(path: Path, text: str) -> None:
    """A write that fails leaves the earlier script whole."""
    require_replaceable(path)
    # Through a link, it is the linked file that was found to be ours.
    real = path.resolve()
    partial = real.with_name(f".{uuid.uuid4().hex}.partial")
    with refused_if_unwritable(path, "The export script"):
        try:
            real.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(_sealed(f"{text}\n\n"), encoding="utf-8")
            partial.replace(real)
        finally:
            partial.unlink(missing_ok=True)


def require_replaceable(path: Path) -> None:
    with refused_if_unwritable(path, "The export script"):
        if not path.exists():
            return
        # Git may have changed the ends of the lines, which reading them as text undoes.
        text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    body, seal, _ = text.rpartition(_SEAL)
    if not seal or text != _sealed(body):
        why = "was edited since it was written" if seal else "is no script that mend wrote"
        raise DelegationSetupError(
            f"{path} {why}, so it is not replaced. Choose another path, or move that file away."
        )


def _sealed(body: str) -> str:
    return f"{body}{_SEAL}{hashlib.sha256(body.encode()).hexdigest()[:16]}\n"


def script_name(test: str, target: str, index: int) -> str:
    """A name that can be imported. The hash keeps apart tests that read the same here."""
    readable = re.sub(r"\W+", "_", f"{test.rpartition('::')[2]}_{target}", flags=re.ASCII)
    unique = hashlib.sha256(ascii((test, target, index)).encode()).hexdigest()[:6]
    return f"ship_{readable.removeprefix('test_')[:_LONGEST_NAME].strip('_')}_{unique}.py"
