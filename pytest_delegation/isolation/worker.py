"""The child's side: run calls from the parent until it hangs up."""

import contextlib
import math
import pickle
import signal
import socket
from typing import Any

# The parent enforces the time limit. The alarm only ends a child whose parent was killed.
_GRACE_SECONDS = 10


def serve(descriptor: int) -> None:
    stream = socket.socket(fileno=descriptor).makefile("rwb")
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            timeout, call = pickle.load(stream)
            signal.alarm(math.ceil(timeout) + _GRACE_SECONDS)
            reply = _run(call)
            signal.alarm(0)
            pickle.dump(reply, stream)
            stream.flush()


def _run(call: bytes) -> tuple[str, Any]:
    try:
        function, args = pickle.loads(call)
        return "returned", function(*args)
    except (OSError, MemoryError, ImportError) as error:
        return "starved", f"{type(error).__name__}: {error}"
    except Exception as error:
        return "raised", f"{type(error).__name__}: {error}"
