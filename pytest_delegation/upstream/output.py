"""Keep upstream's chatter out of the user's terminal."""

import io
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout

_STANDARD = (1, 2)
# For each `muted` that is in force, from the outermost on, copies of the descriptors before it.
_saved: list[dict[int, int]] = []
_redirecting = threading.RLock()


@contextmanager
def muted() -> Iterator[None]:
    """Discard what Python code, native code and subprocesses print."""
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    with _redirecting:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        _saved.append(saved := _redirect(dict.fromkeys(_STANDARD, nowhere)))
        os.close(nowhere)
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        with _redirecting:
            _saved.remove(saved)
            _restore(saved)


@contextmanager
def unmuted() -> Iterator[None]:
    """Let another thread write a line to a stream that it has had since before `muted`."""
    with _redirecting, ExitStack() as undo:
        if _saved:
            undo.callback(_restore, _redirect(_saved[0]))
        yield


def _redirect(targets: Mapping[int, int]) -> dict[int, int]:
    saved = {descriptor: os.dup(descriptor) for descriptor in targets}
    for descriptor, target in targets.items():
        os.dup2(target, descriptor)
    return saved


def _restore(saved: Mapping[int, int]) -> None:
    for descriptor, copy in saved.items():
        os.dup2(copy, descriptor)
        os.close(copy)
