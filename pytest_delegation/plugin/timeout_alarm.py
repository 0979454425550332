"""pytest-timeout raises wherever the test happens to be, and upstream is not written for that."""

import signal
import traceback
from collections.abc import Callable
from types import FrameType

_UNINTERRUPTIBLE_FUNCTIONS = {
    # Every import. torch and ExecuTorch cannot be imported again after half an import.
    "_find_and_load",
    # This function of torch swaps operator kernels for the whole process, outside its own `try`.
    "_override_composite_implicit_decomp",
}

_RETRY_SECONDS = 0.05
# A minute in all, so that an import that hangs is still ended.
_MAX_RETRIES = 1200


def wrap_alarm(
    handler: Callable[[int, FrameType | None], object],
    *,
    patient: bool,
    on_stop: Callable[[], None],
) -> None:
    """Call `on_stop` if `handler` raises. A patient alarm lets uninterruptible code finish."""
    retries_left = _MAX_RETRIES if patient else 0

    def on_alarm(number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        nonlocal retries_left
        if retries_left and _is_bad_moment(frame):
            retries_left -= 1
            signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
            return
        try:
            # pytest-timeout's handler raises, except under a debugger.
            handler(number, frame)
        except BaseException:
            on_stop()
            raise

    signal.signal(signal.SIGALRM, on_alarm)


def _is_bad_moment(frame: FrameType | None) -> bool:
    # Some instructions have no line number, and pytest crashes on a traceback with one of them.
    return any(
        line is None or caller.f_code.co_name in _UNINTERRUPTIBLE_FUNCTIONS
        for caller, line in traceback.walk_stack(frame)
    )
