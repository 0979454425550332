"""A reusable child process that hosts the native tools, so that their crashes stay there."""

import contextlib
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, TypeVar

from ..core.errors import InternalError, ToolError
from ..core.options import TIMEOUT_SETTING
from ..upstream.blame import bug_report, call_out, is_from_outside, is_our_bug

T = TypeVar("T")

_START = (
    "import sys; sys.path[:] = sys.argv[2:];"
    "from pytest_delegation.execute.child import serve; serve(int(sys.argv[1]))"
)
# A person, a limit on time or a lack of memory sends these. A tool's own crash sends others.
_SENT_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGALRM, signal.SIGXCPU)


class _Outcome(Enum):
    """How a call in the child ended."""

    RETURNED = auto()
    RAISED = auto()
    # The call raised for lack of memory, of disk space or of a module.
    MACHINE_FAILED = auto()
    OUR_BUG = auto()
    # The tool ended its process.
    CRASHED = auto()
    # A time-out or a signal from outside ended it.
    STOPPED = auto()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {int(number): number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, 'a signal')} (signal {-status})"


def with_last_output(message: str, output: str) -> str:
    lines = [line.strip()[:200] for line in output.splitlines() if line.strip()][-6:]
    if not lines:
        return f"{message}\nIt printed nothing."
    return "\n    ".join([f"{message}\nIts last output:", *lines])


class Child:
    """Starts on first use and again after a crash. `output` is what the last call printed."""

    def __init__(self, timeout: float, variables: Mapping[str, str] | None = None) -> None:
        self.timeout = timeout
        self.output = ""
        self._variables = variables or {}
        self._process: _Process | None = None
        # A test's threads may check programs at the same time.
        self._lock = threading.Lock()
        self._others: dict[object, Child] = {}

    def with_variables(self, variables: Mapping[str, str]) -> "Child":
        """Another child, for a tool that needs these environment variables from the start."""
        return self._others.setdefault(frozenset(variables.items()), Child(self.timeout, variables))

    def call(self, tool: str, function: Callable[..., T], *args: Any) -> T:
        """Run a module-level function in the child. A tool's failure is a `ToolError`."""
        with self._lock:
            return self._call(tool, function, *args)

    def _call(self, tool: str, function: Callable[..., T], *args: Any) -> T:
        if self._process is None or self._process.popen.poll() is not None:
            self._stop()
            self._process = _Process(self.timeout, self._variables)
        process = self._process
        try:
            outcome, value = process.exchange((self.timeout, pickle.dumps((function, args))))
        except TimeoutError:
            outcome = _Outcome.STOPPED
            value = f"timed out after {self.timeout:g} s. Raise {TIMEOUT_SETTING}"
        except (EOFError, OSError, pickle.UnpicklingError):
            status = process.wait_for_exit()
            outcome = _Outcome.STOPPED if -status in _SENT_FROM_OUTSIDE else _Outcome.CRASHED
            value = describe_exit(status)
        except BaseException:
            # Ctrl-C or pytest-timeout: the child is still at work, and nobody will read its reply.
            self._stop()
            raise
        self.output = process.take_output()
        if outcome == _Outcome.RETURNED:
            return value  # type: ignore[no-any-return]
        self._stop()
        if outcome == _Outcome.OUR_BUG:
            raise InternalError(value)
        is_lost = outcome in (_Outcome.STOPPED, _Outcome.CRASHED)
        message = f"{tool} {value}." if is_lost else f"{tool} failed: {value}"
        raise ToolError(
            with_last_output(message, self.output),
            transient=outcome != _Outcome.RAISED,
            inconclusive=outcome in (_Outcome.STOPPED, _Outcome.MACHINE_FAILED),
        )

    def close(self) -> None:
        for other in self._others.values():
            other.close()
        self._stop()

    def _stop(self) -> None:
        if self._process:
            self._process.stop()
            self._process = None


class _Process:
    def __init__(self, timeout: float, variables: Mapping[str, str]) -> None:
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(timeout)
        with theirs:
            # -u also unbuffers C's stdio, so that a tool's last words survive its crash.
            self.popen = subprocess.Popen(
                [sys.executable, "-uWignore", "-c", _START, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env={**os.environ, **variables},
                pass_fds=[theirs.fileno()],
            )

    def exchange(self, request: object) -> Any:
        self._socket.sendall(pickle.dumps(request))
        with self._socket.makefile("rb") as replies:
            return pickle.load(replies)

    def wait_for_exit(self) -> int:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(timeout=5)
        self.popen.kill()
        return self.popen.wait()

    def take_output(self) -> str:
        self._log.seek(0)
        output = self._log.read().decode(errors="replace")
        self._log.seek(0)
        self._log.truncate()
        return output

    def stop(self) -> None:
        self.popen.kill()
        self.popen.wait()
        self._socket.close()
        self._log.close()


# The child's side: run calls from the parent until it hangs up.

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


def _run(call: bytes) -> tuple[_Outcome, Any]:
    try:
        function, args = pickle.loads(call)
        return _Outcome.RETURNED, call_out(function, *args)
    except ToolError as error:
        return _Outcome.RAISED, str(error)
    except Exception as error:
        if is_our_bug(error):
            return _Outcome.OUR_BUG, bug_report(error)
        outcome = _Outcome.MACHINE_FAILED if is_from_outside(error) else _Outcome.RAISED
        return outcome, f"{type(error).__name__}: {error}"
