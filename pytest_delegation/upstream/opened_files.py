"""Note the files that a piece of code reads and writes, through Python's audit events."""

import csv
import hashlib
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any

from .blame import call_out
from .patch import patched_if_unchanged

# What these read is source code for a traceback, or part of an import or of a package's metadata.
_READERS_OF_CODE = (
    *("linecache", "torch._dynamo.funcname_cache", "torch._dynamo.pgo"),
    *("importlib._bootstrap", "importlib.metadata"),
)
# By package, the distribution whose version covers its files and the classes that it unpickles.
_TOOLS = {name: name for name in ("torch", "torchao", "executorch", "numpy")}
_TOOLS["ethosu"] = "ethos-u-vela"


@dataclass
class OpenedFiles:
    # By path, the digest of what was in it when it was opened. None if there was no such file.
    read: dict[str, str | None] = field(default_factory=dict)
    written: list[Path] = field(default_factory=list)
    # What the code did besides, which no digest of a file covers, as in "unpickles a Config".
    unseen: list[str] = field(default_factory=list)


_noting: ContextVar[tuple[OpenedFiles, ...]] = ContextVar("noting", default=())


@contextmanager
def files_noted(opened: OpenedFiles | None = None) -> Iterator[OpenedFiles]:
    """Temporary files are left out, if they are gone by the end."""
    _listen()
    opened = opened or OpenedFiles()
    token = _noting.set((*_noting.get(), opened))
    try:
        with _safetensors_noted():
            yield opened
    finally:
        _noting.reset(token)
        opened.written = [path for path in opened.written if path.is_file()]
        for path, content in list(opened.read.items()):
            is_temporary = Path(path).is_relative_to(tempfile.gettempdir())
            if content and is_temporary and not Path(path).exists():
                del opened.read[path]


def _safetensors_noted() -> AbstractContextManager[object]:
    """`torch.load` hands such a file to native code, whose reading no audit event shows."""

    def noting(load_file: Callable[..., Any]) -> Callable[..., Any]:
        def note_and_load(filename: Any, *args: Any, **kwargs: Any) -> Any:
            note_read(filename)
            return call_out(load_file, filename, *args, **kwargs)

        return note_and_load

    return patched_if_unchanged("safetensors.torch:load_file", None, noting)


def note_unseen(action: str) -> None:
    """`action` completes "It ...", and is something that no digest of a file covers."""
    for opened in _noting.get():
        opened.unseen.append(action)


def note_read(file: str | os.PathLike[str]) -> None:
    """Say so of a file that another process reads, or whose mere existence counts."""
    if not (noting := _noting.get()) or _is_installed(path := Path(file).absolute()):
        return
    # A path that cannot be looked at counts as missing. Its reader will say what is wrong with it.
    with suppress(OSError):
        if path.exists() and not path.is_file():
            note_unseen(f"reads {path}, which is no regular file")
    content = content_of(str(path))
    for opened in noting:
        opened.read.setdefault(str(path), content)


@contextmanager
def unnoted() -> Iterator[None]:
    token = _noting.set(())
    try:
        yield
    finally:
        _noting.reset(token)


def content_of(path: str) -> str | None:
    """The digest of a file, or None if it cannot be read."""
    with suppress(OSError), unnoted():
        # To open a pipe would wait for its other end.
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


@cache
def _listen() -> None:
    # Python has no way to remove the hook. Outside `files_noted`, it returns at once.
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _noting.get():
        file, mode, _ = arguments
        # Without a mode, it is `os.open`, as tempfile and shutil use it.
        if mode and not isinstance(file, int) and not _reads_code(sys._getframe(1)):
            _note_open(os.fsdecode(file), mode)
    elif event == "pickle.find_class":
        module, name = arguments
        if not is_of_a_tool(module):
            note_unseen(f"unpickles a {module}.{name}")


def _note_open(file: str, mode: str) -> None:
    if set(mode) & set("wax+"):
        for opened in _noting.get():
            opened.written.append(Path(file).absolute())
    else:
        note_read(file)


def _reads_code(opener: FrameType) -> bool:
    callers = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(opener)]
    # A check may itself run in an import, so only the frames inside our own count.
    inside = list(takewhile(_is_not_the_checks, callers))
    return any(module.startswith(_READERS_OF_CODE) for module in inside)


def _is_not_the_checks(module: str) -> bool:
    """Our wrappers around `open` stand between a reader and its file."""
    is_wrapper = module.endswith((".redirected_writes", ".blame"))
    return is_wrapper or not module.startswith("pytest_delegation.")


@cache
def is_of_a_tool(module: str) -> bool:
    """Whether the versions of the tools and of Python cover the module's code."""
    return module.partition(".")[0] in (*_TOOLS, "pytest_delegation", *sys.stdlib_module_names)


def _is_installed(path: Path) -> bool:
    """Whether a tool came with it. A user's file can lie in a folder of the same name."""
    if str(path) == os.devnull:
        return True
    return any(str(path) in _files_of(name) for name in _TOOLS.keys() & set(path.parts))


@cache
def _files_of(package: str) -> frozenset[str]:
    with suppress(metadata.PackageNotFoundError), unnoted():
        installed = metadata.distribution(_TOOLS[package])
        home, record = installed.locate_file(""), installed.read_text("RECORD") or ""
        return frozenset(f"{home}/{row[0]}" for row in csv.reader(record.splitlines()) if row)
    return frozenset()
