"""Write the report files that a run asks for."""

import tempfile
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

from ..records.errors import DelegationSetupError
from .run import Run

# Each is a module beside this one, with a `render(run)`.
REPORT_FORMATS = ("json", "markdown", "html")


def write_reports(run: Run, files: Mapping[str, Path]) -> None:
    for name, path in files.items():
        text = import_module(f".{name}", __package__).render(run)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")


def require_writable(
    files: Mapping[str, Path], folders: Mapping[str, Path | None], flag_prefix: str
) -> None:
    """Create the parent folders now, so that no run is wasted on a path that cannot be written."""
    if len({file.resolve() for file in files.values()}) < len(files):
        raise DelegationSetupError("Two reports have the same path. Give each its own file.")
    places = {name: file.parent for name, file in files.items()}
    places |= {name: folder for name, folder in folders.items() if folder}
    for name, folder in places.items():
        try:
            if name in files and files[name].exists():
                files[name].open("a").close()
            else:
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise DelegationSetupError(
                f"{flag_prefix}{name}: cannot write {files.get(name, folder)} ({error.strerror}). "
                "Choose another path."
            ) from None
