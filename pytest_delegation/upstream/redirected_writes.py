"""Keep the files that a `lower` function writes for a variant of the model from the user's paths.

A file that it opens for writing goes to a temporary folder. Any other way to change a file, such as
a rename or a subprocess, cannot be redirected, and stops the function before it takes effect.
"""

import os
import shutil
import stat
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from .blame import call_out
from .opened_files import note_unseen
from .patch import patched, patched_if_unchanged

# By audit event, the positions of the paths that it changes.
_CHANGES = {
    "os.rename": (0, 1),
    "os.remove": (0,),
    "os.rmdir": (0,),
    "os.truncate": (0,),
    "os.link": (1,),
    "os.symlink": (1,),
    "shutil.rmtree": (0,),
}
_PROCESSES = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork")
_TOOLS = ("torch", "torchao", "executorch", "pytest_delegation")


class WriteStopped(BaseException):
    """No `Exception`, so that the user's function cannot catch this and go on to write."""


@dataclass
class _Overlay:
    folder: Path
    # What `tempfile` has made meanwhile. Tools exchange such files, and no user keeps them.
    temporary: list[Path] = field(default_factory=list)

    def is_the_users(self, path: Any) -> bool:
        if not isinstance(path, str | bytes | os.PathLike):
            return False
        found = _absolute(path)
        is_device = found.exists() and not (found.is_file() or found.is_dir())
        return not is_device and not any(map(found.is_relative_to, [self.folder, *self.temporary]))

    def place_of(self, path: Any) -> Path:
        return self.folder.joinpath(*_absolute(path).parts[1:])


_overlay: ContextVar[_Overlay | None] = ContextVar("overlay", default=None)


@contextmanager
def writes_redirected() -> Iterator[None]:
    _listen()
    with ExitStack() as undo:
        overlay = _Overlay(
            Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="delegation-")))
        )
        undo.enter_context(patched("builtins:open", _redirecting_open))
        undo.enter_context(patched("io:open", _redirecting_open))
        undo.enter_context(patched("os:stat", _redirecting_stat))
        # Two writers are native code. Each takes its path at the given position.
        for target, position in (
            ("torch._C:PyTorchFileWriter", 0),
            ("safetensors.torch:serialize_file", 1),
        ):
            writer = partial(_redirecting_writer, position=position)
            undo.enter_context(patched_if_unchanged(target, None, writer))
        token = _overlay.set(overlay)
        try:
            yield
        finally:
            _overlay.reset(token)
            # A function that was stopped before its rename has left its draft.
            for draft in filter(Path.is_file, overlay.temporary):
                draft.unlink()


def for_writing(path: Any) -> Any:
    """Where a write to `path` goes. That is the path itself, unless writes are redirected."""
    if (overlay := _overlay.get()) is None or not overlay.is_the_users(path):
        return path
    # The cache must know that the function has to run, though nothing is left of this write.
    note_unseen(f"writes {_absolute(path).name}")
    place = overlay.place_of(path)
    place.parent.mkdir(parents=True, exist_ok=True)
    return str(place)


def _absolute(path: Any) -> Path:
    # `Path.resolve` would call `os.stat`, which is redirected itself.
    return Path(os.path.realpath(os.fsdecode(path)))


def _redirecting_open(real_open: Callable[..., Any]) -> Callable[..., Any]:
    def redirecting_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        overlay = _overlay.get()
        # With an opener, as `tempfile` has one, `file` is not what gets opened.
        if overlay and not kwargs.get("opener") and overlay.is_the_users(file):
            is_redirected = (place := overlay.place_of(file)).is_file()
            if is_redirected or set(mode) & set("wax+"):
                users, file = file, for_writing(file)
                keeps_content = not (is_redirected or set(mode) & set("wx"))
                if keeps_content and _absolute(users).is_file():
                    shutil.copyfile(users, place)
        return call_out(real_open, file, mode, *args, **kwargs)

    return redirecting_open


def _redirecting_stat(real_stat: Callable[..., Any]) -> Callable[..., Any]:
    """Code that has written a file may ask whether it exists, or for its size."""

    def redirecting_stat(path: Any, **kwargs: Any) -> Any:
        if (overlay := _overlay.get()) and isinstance(path, str | bytes | os.PathLike):
            with suppress(OSError):
                if stat.S_ISREG((found := real_stat(overlay.place_of(path))).st_mode):
                    return found
        return call_out(real_stat, path, **kwargs)

    return redirecting_stat


def _redirecting_writer(writer: Callable[..., Any], position: int) -> Callable[..., Any]:
    def redirecting_writer(*args: Any, **kwargs: Any) -> Any:
        redirected = (for_writing(x) if n == position else x for n, x in enumerate(args))
        return call_out(writer, *redirected, **kwargs)

    return redirecting_writer


@cache
def _listen() -> None:
    # Python has no way to remove the hook. Outside `writes_redirected`, it returns at once.
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if (overlay := _overlay.get()) is None:
        return
    if event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
        overlay.temporary.append(_absolute(arguments[0]))
    elif event in _PROCESSES and _is_the_users_doing():
        raise WriteStopped("starts another program")
    elif event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        paths = [arguments[position] for position in _CHANGES.get(event, (0,))]
        # `rmtree` has been asked about its folder, and names the files relative to that.
        is_within_a_folder = event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1)
        for path in filter(overlay.is_the_users, paths):
            is_nameless = event == "open" and _absolute(path).is_dir()
            if not (is_within_a_folder or is_nameless) and _is_the_users_doing():
                raise WriteStopped(f"changes {_absolute(path).name}")


def _is_the_users_doing() -> bool:
    """Upstream starts its own tools, and Python writes its own bytecode."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in ("importlib", "_frozen_importlib", "_frozen_importlib_external", *_TOOLS):
            return False
        if package not in sys.stdlib_module_names:
            return True
    return False
