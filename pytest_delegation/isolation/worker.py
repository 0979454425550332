"""The child's side: run calls from the parent until it hangs up."""

import contextlib
import math
import pickle
import signal
import socket
from typing import Any

from ..records.errors import ToolError
from .blame import bug_report, call_out, is_from_outside, is_our_bug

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
        return "returned", call_out(function, *args)
    except ToolError as error:
        return "raised", str(error)
    except Exception as error:
        if is_our_bug(error):
            return "our bug", bug_report(error)
        return "starved" if is_from_outside(error) else "raised", f"{type(error).__name__}: {error}"
