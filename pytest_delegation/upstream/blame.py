"""Tell a bug of this package from a failure of the model or of a tool.

Whatever may fail on a user's model is called through `call_out`. So an exception is our own if the
innermost of our frames in its traceback is any other.
"""

import subprocess
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import ParamSpec, TypeVar

from ..core.errors import DelegationSetupError, InternalError, StageFailure, ToolError
from ..core.findings import Cause
from .messages import cause_in

P = ParamSpec("P")
T = TypeVar("T")

_PACKAGE = Path(__file__).parents[1]
_FROM_OUTSIDE = (ImportError, KeyboardInterrupt, MemoryError, OSError, subprocess.TimeoutExpired)
_ON_PURPOSE = (DelegationSetupError, StageFailure, ToolError)


def call_out(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call the user's code or upstream's. What it raises is no bug of ours."""
    __tracebackhide__ = True
    return function(*args, **kwargs)


def causes_of(error: BaseException) -> list[BaseException]:
    """The error, and all that led to it. The root cause is the last."""
    chain = [error]
    while chain[-1].__cause__ and chain[-1].__cause__ not in chain:
        chain.append(chain[-1].__cause__)
    return chain


def frames_of(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    """The frames and line numbers, from where the error was caught to its root cause."""
    for link in causes_of(error):
        yield from traceback.walk_tb(link.__traceback__)


def is_from_outside(error: BaseException) -> bool:
    """Whether the machine or the installation is at fault, whoever's code met the error."""
    cause = causes_of(error)[-1]
    return isinstance(cause, _FROM_OUTSIDE) or cause_in(str(cause)) == Cause.OUT_OF_MEMORY


def is_our_bug(error: BaseException) -> bool:
    if is_from_outside(error) or any(isinstance(link, _ON_PURPOSE) for link in causes_of(error)):
        return False
    codes = [frame.f_code for frame, _ in frames_of(error)]
    own = [code for code in codes if Path(code.co_filename).is_relative_to(_PACKAGE)]
    return bool(own) and own[-1] is not call_out.__code__


def bug_report(error: BaseException) -> str:
    return (
        "This is a bug in pytest-delegation, and says nothing about your model. "
        f"Please report it with this traceback:\n\n{''.join(traceback.format_exception(error))}"
    ).rstrip()


@contextmanager
def bugs_as_internal_errors() -> Iterator[None]:
    """Raise an `InternalError` for a bug of ours, also if upstream has wrapped it."""
    try:
        yield
    except DelegationSetupError:
        raise
    except Exception as error:
        for link in causes_of(error):
            if isinstance(link, InternalError):
                raise link from None
        if is_our_bug(error):
            raise InternalError(bug_report(error)) from error
        raise
