"""Turn whatever a stage raises into its root cause."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from ..graphs.sources import Frame, frames_in, users_site
from ..isolation.blame import causes_of, frames_of, is_from_outside, our_bugs_named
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
_MAY_NOT_RECUR = (RecursionError, SystemExit, subprocess.SubprocessError)


@contextmanager
def errors_blamed_on(stage: Stage, root: Path, *, mute: bool = True) -> Iterator[None]:
    """Raise a `StageFailure` for whatever goes wrong inside, unless it is our own bug.

    The user's own code runs with `mute=False`, so that `breakpoint()` works in it.
    """
    try:
        with our_bugs_named(), muted() if mute else nullcontext():
            yield
    except (DelegationSetupError, StageFailure):
        raise
    except (Exception, SystemExit) as error:
        raise _failure(stage, error, root) from error


def _failure(stage: Stage, error: BaseException, root: Path) -> StageFailure:
    chain = causes_of(error)
    if tool := next((link for link in chain if isinstance(link, ToolError)), None):
        described = StageError(stage=stage, message=str(tool), inconclusive=tool.inconclusive)
        return StageFailure(described, transient=tool.transient)
    cause = chain[-1]
    message = f"{type(cause).__name__}: {_shortened(str(cause))}"
    if passes := _FAILED_PASS.findall("\n".join(map(str, chain))):
        message += f"\n(raised in {passes[-1]})"
    frames = [Frame(frame.f_code.co_filename, line) for frame, line in frames_of(error)]
    site = users_site(frames + frames_in(str(cause)), root)
    described = StageError(
        stage=stage,
        message=message,
        source=site.source,
        source_line=site.line,
        inconclusive=is_from_outside(error),
    )
    transient = described.inconclusive or isinstance(cause, _MAY_NOT_RECUR) or "allocate" in message
    return StageFailure(described, transient=transient)


def _shortened(text: str) -> str:
    text = _BOILERPLATE.split(text)[0].strip()
    lines = [line for line in text.splitlines() if line.strip()]
    short = "\n".join(lines[:_MAX_LINES])[:_MAX_CHARACTERS]
    return short if short == "\n".join(lines) else f"{short} ..."
