"""Start a simulator so that none of its processes outlives this one."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

_SECONDS_TO_STOP = 3
# This shell leads the simulator's process group. Its input ends when we die, even by SIGKILL.
_WATCHDOG = f"trap '' TERM; read line; kill -s TERM 0; sleep {_SECONDS_TO_STOP}; kill -s KILL 0"


@contextmanager
def supervised(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """`options` are those of `Popen`."""
    silent: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG], stdin=subprocess.PIPE, process_group=0, **silent
        ) as watchdog,
        subprocess.Popen(command, process_group=watchdog.pid, **options) as process,
    ):
        try:
            yield process
        finally:
            # SIGTERM first: the FVP's wrappers for macOS remove their container in a handler.
            for stop in (signal.SIGTERM, signal.SIGKILL):
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(watchdog.pid, stop)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_TO_STOP)
