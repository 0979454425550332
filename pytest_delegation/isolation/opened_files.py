"""Note the files that a piece of code reads and writes, through Python's audit events."""

import hashlib
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any

# What these read is source code for a traceback, or part of an import or of a package's metadata.
_READERS_OF_CODE = (
    *("linecache", "torch._dynamo.funcname_cache", "torch._dynamo.pgo"),
    *("importlib._bootstrap", "importlib.metadata"),
)
# The tools' versions cover their files, and the classes that they unpickle.
_TOOLS = ("torch", "torchao", "executorch", "ethosu", "numpy", "pytest_delegation")


@dataclass
class OpenedFiles:
    # By path, the digest of what was in it when it was opened. None if there was no such file.
    read: dict[str, str | None] = field(default_factory=dict)
    written: list[Path] = field(default_factory=list)
    # What it took in besides, which no digest of a file covers. Each completes "It ...".
    unseen: list[str] = field(default_factory=list)


_noting: ContextVar[tuple[OpenedFiles, ...]] = ContextVar("noting", default=())


@contextmanager
def files_noted() -> Iterator[OpenedFiles]:
    """Temporary files are left out, if they are gone by the end."""
    _listen()
    opened = OpenedFiles()
    token = _noting.set((*_noting.get(), opened))
    try:
        yield opened
    finally:
        _noting.reset(token)
        opened.written = [path for path in opened.written if path.is_file()]
        for path, content in list(opened.read.items()):
            is_temporary = Path(path).is_relative_to(tempfile.gettempdir())
            if content and is_temporary and not Path(path).exists():
                del opened.read[path]


def note_read(file: str | os.PathLike[str]) -> None:
    """Say so of a file that another process reads, or whose mere existence counts."""
    if not (noting := _noting.get()) or _is_of_a_tool(path := Path(file).absolute()):
        return
    # A path that cannot be looked at counts as missing. Its reader will say what is wrong with it.
    with suppress(OSError):
        if path.exists() and not path.is_file():
            for opened in noting:
                opened.unseen.append(f"reads {path}, which is no regular file")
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
        if module.partition(".")[0] not in (*_TOOLS, *sys.stdlib_module_names):
            for opened in _noting.get():
                opened.unseen.append(f"unpickles a {module}.{name}")


def _note_open(file: str, mode: str) -> None:
    if set(mode) & set("wax+"):
        for opened in _noting.get():
            opened.written.append(Path(file).absolute())
    else:
        note_read(file)


def _reads_code(opener: FrameType) -> bool:
    callers = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(opener)]
    # A check may itself run in an import, so only the frames inside our own count.
    inside = list(takewhile(lambda module: not module.startswith("pytest_delegation."), callers))
    return any(module.startswith(_READERS_OF_CODE) for module in inside)


def _is_of_a_tool(path: Path) -> bool:
    folders = (
        folder for name in _TOOLS for folder in getattr(sys.modules.get(name), "__path__", ())
    )
    return any(map(path.is_relative_to, (*folders, os.devnull)))
