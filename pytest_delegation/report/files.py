"""Write the report files that a run asks for."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from ..records.errors import DelegationSetupError
from .run import Run

# Each is a module beside this one, with a `render(run)`.
REPORT_FORMATS = ("json", "markdown", "html")
NOT_BEGUN = Run((), complete=False, versions={})
# All reports of one format begin with this many equal bytes.
_SIGNATURE_BYTES = 15


def write_reports(run: Run, files: Mapping[str, Path]) -> dict[str, str]:
    """Write all that can be written. Returns, by format, why one could not."""
    problems = {}
    for name, path in files.items():
        content = _rendered(name, run)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except OSError as error:
            problems[name] = f"could not be written to {path}: {error.strerror}"
            # The half of a report that was written may say "passed".
            with suppress(OSError):
                os.truncate(path, 0)
    return problems


def describe_written(files: Mapping[str, Path], problems: Mapping[str, str]) -> list[str]:
    return [
        f"{name} report {problems[name]}" if name in problems else f"{name} report: {path}"
        for name, path in files.items()
    ]


def withdraw_reports(files: Mapping[str, Path]) -> None:
    """Make earlier reports say "partial". The paths are not validated yet, so spare other files."""
    for name, path in files.items():
        with suppress(OSError):
            if path.is_file():
                with path.open("rb") as file:
                    signature = file.read(_SIGNATURE_BYTES)
                if signature == _rendered(name, NOT_BEGUN)[:_SIGNATURE_BYTES]:
                    write_reports(NOT_BEGUN, {name: path})


def _rendered(name: str, run: Run) -> bytes:
    text: str = import_module(f".{name}", __package__).render(run)
    return text.encode(errors="backslashreplace")


def require_apart(
    files: Mapping[str, Path], inputs: Iterable[str | Path | None], flag_prefix: str
) -> None:
    read = {Path(file).resolve() for file in inputs if file}
    for name, path in files.items():
        if path.resolve() in read:
            raise DelegationSetupError(
                f"{flag_prefix}{name} would overwrite {path}. Choose another path."
            )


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
