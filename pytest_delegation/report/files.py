"""Write the report files that a run asks for, and replace nothing but an earlier report."""

import errno
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

from ..core.errors import DelegationSetupError
from .run import Report

_NOT_BEGUN = Report((), complete=False, versions={})

# How the reports of every release begin. Git or an editor may have changed their white space.
_VERDICT = "(passed|failed|partial|nothing checked)"
_BEGINNINGS = {
    "json": r'\{\s*"schema":\s*\d+,\s*"complete":\s*(true|false),\s*"(narrowed_to|verdict)":',
    "markdown": rf"## Delegation: {_VERDICT}\n",
    "html": rf"<!DOCTYPE html>\s*(<[^>]*>\s*)*<title>Delegation: {_VERDICT}</title>",
    "diff": r"## Delegation diff: (no regression|partial|[\d,]+ cases? got worse)\n",
}
_BEGINNING_LENGTH = 1000
_STREAM_FOLDERS = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))


def write_reports(run: Report, files: Mapping[str, Path]) -> dict[str, str]:
    """Write all that can be written. Returns, by format, why one could not."""
    problems = {}
    for name, path in files.items():
        try:
            write_report(name, path, import_module(f".{name}", __package__).render(run))
        except OSError as error:
            problems[name] = f"could not be written to {path}: {error.strerror}"
    return problems


def write_report(kind: str, path: Path, text: str) -> None:
    content = text.encode(errors="backslashreplace")
    if _is_shared(path):
        with path.open("ab") as file:
            # A blank line keeps the heading apart from what stands before it.
            file.write(b"\n" + content if path.stat().st_size else content)
        return
    # This was refused at the start, but the run itself may have made such a file since.
    if _holds_something_else(kind, path):
        raise FileExistsError(errno.EEXIST, f"it holds something else than our {kind} report")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.write_bytes(content)
    except OSError:
        # The half of a report that was written may say "passed".
        with suppress(OSError):
            os.truncate(path, 0)
        raise


def _is_shared(path: Path) -> bool:
    """Whether others write to it too: GitHub's step summary, standard output or a pipe."""
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    if summary and path.resolve() == Path(summary).resolve():
        return True
    return path.exists() and (path.parent in _STREAM_FOLDERS or path.is_fifo())


def _holds_something_else(kind: str, path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        beginning = file.read(_BEGINNING_LENGTH)
    is_empty = len(beginning) < _BEGINNING_LENGTH and not beginning.strip()
    return not is_empty and not re.match(_BEGINNINGS[kind], beginning.lstrip())


def describe_written(files: Mapping[str, Path], problems: Mapping[str, str]) -> list[str]:
    return [
        f"{name} report {problems[name]}" if name in problems else f"{name} report: {path}"
        for name, path in files.items()
    ]


def begin_reports(files: Mapping[str, Path]) -> None:
    """If this run is killed, an earlier run's "passed" must not stand in for it."""
    write_partial_reports(_NOT_BEGUN, files)


def write_partial_reports(run: Report, files: Mapping[str, Path]) -> None:
    """The final reports will replace these. A shared file would keep both, so it gets none."""
    write_reports(run, {name: path for name, path in files.items() if not _is_shared(path)})


def withdraw_reports(files: Mapping[str, Path]) -> None:
    """The same before the paths are validated, so it touches only reports that are there."""
    for name, path in files.items():
        with suppress(OSError):
            if path.is_file() and path.stat().st_size:
                begin_reports({name: path})


def require_replaceable(kind: str, path: Path, flag: str) -> None:
    with suppress(OSError):
        if not _is_shared(path) and _holds_something_else(kind, path):
            raise DelegationSetupError(
                f"{flag} would overwrite {path}, which is no {kind} report of pytest-delegation. "
                f"The flag takes the path of the file to write, as in {flag}=PATH. "
                "Choose another path, or move that file away."
            )


def require_apart(
    files: Mapping[str, Path], inputs: Iterable[str | Path | None], flag_prefix: str
) -> None:
    read = {Path(file).resolve() for file in inputs if file}
    for name, path in files.items():
        if path.resolve() in read:
            raise DelegationSetupError(
                f"{flag_prefix}{name} would overwrite {path}. Choose another path."
            )


def require_reports_writable(files: Mapping[str, Path], flag_prefix: str) -> None:
    """Create the parent folders now, so that no run is wasted on a path that cannot be written."""
    if len({file.resolve() for file in files.values()}) < len(files):
        raise DelegationSetupError("Two reports have the same path. Give each its own file.")
    for name, path in files.items():
        require_replaceable(name, path, f"{flag_prefix}{name}")
    for name, path in files.items():
        with refused_if_unwritable(path, f"{flag_prefix}{name}"):
            if not path.exists():
                _try_writing_in(path.parent)
            # Whoever reads a pipe would take its closing for the end.
            elif not path.is_fifo():
                path.open("ab").close()


def require_writable_folder(folder: Path | None, flag: str) -> None:
    if folder:
        with refused_if_unwritable(folder, flag):
            _try_writing_in(folder)


def _try_writing_in(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


@contextmanager
def refused_if_unwritable(path: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DelegationSetupError(
            f"{flag}: cannot write {path} ({error.strerror}). Choose another path."
        ) from None
