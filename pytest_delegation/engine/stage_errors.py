"""Turn whatever a stage raises into its root cause."""

import re
import subprocess
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import FrameType

from ..graphs.sources import Frame, frames_in, users_site
from ..isolation.output import muted
from ..records.errors import DelegationSetupError, StageFailure, ToolError
from ..records.result import Stage, StageError

_MAX_LINES = 10
_MAX_CHARACTERS = 900
_BOILERPLATE = re.compile(
    r"\n\s*(While executing|from user code|Developer debug context|For more (details|information)"
    r"|Set TORCH|Caused by:)"
)
_FAILED_PASS = re.compile(r"An error occurred when running the '(\w+)' pass")
_NOT_THE_MODELS_FAULT = (
    ImportError,
    KeyboardInterrupt,
    MemoryError,
    OSError,
    RecursionError,
    SystemExit,
    subprocess.SubprocessError,
)


@contextmanager
def errors_blamed_on(stage: Stage, root: Path, *, mute: bool = True) -> Iterator[None]:
    """Raise a `StageFailure` for whatever goes wrong inside.

    The user's own code runs with `mute=False`, so that `breakpoint()` works in it.
    """
    try:
        with muted() if mute else nullcontext():
            yield
    except (DelegationSetupError, StageFailure):
        raise
    except (Exception, SystemExit) as error:
        raise _failure(stage, error, root) from error


def _failure(stage: Stage, error: BaseException, root: Path) -> StageFailure:
    chain = [error]
    while chain[-1].__cause__ and chain[-1].__cause__ not in chain:
        chain.append(chain[-1].__cause__)
    if tool := next((link for link in chain if isinstance(link, ToolError)), None):
        return StageFailure(StageError(stage=stage, message=str(tool)), transient=tool.transient)
    cause = chain[-1]
    message = f"{type(cause).__name__}: {_shortened(str(cause))}"
    if passes := _FAILED_PASS.findall("\n".join(map(str, chain))):
        message += f"\n(raised in {passes[-1]})"
    frames = [Frame(frame.f_code.co_filename, line) for frame, line in _walk(chain)]
    site = users_site(frames + frames_in(str(cause)), root)
    return StageFailure(
        StageError(stage=stage, message=message, source=site.source, source_line=site.line),
        transient=isinstance(cause, _NOT_THE_MODELS_FAULT) or "allocate" in message,
    )


def _walk(chain: list[BaseException]) -> Iterator[tuple[FrameType, int]]:
    for link in chain:
        yield from traceback.walk_tb(link.__traceback__)


def _shortened(text: str) -> str:
    text = _BOILERPLATE.split(text)[0].strip()
    lines = [line for line in text.splitlines() if line.strip()]
    short = "\n".join(lines[:_MAX_LINES])[:_MAX_CHARACTERS]
    return short if short == "\n".join(lines) else f"{short} ..."
