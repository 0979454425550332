"""Turn whatever a stage raises into a `StageFailure` that names its root cause."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from torch.fx import Node

from ..core.errors import DelegationSetupError, StageFailure, ToolError
from ..core.findings import Cause, Stage, StageError, TransientError
from ..execute.graphs.sources import Frame, frame_of, frames_in, users_site
from ..upstream.blame import bugs_as_internal_errors, causes_of, frames_of, is_from_outside
from ..upstream.messages import cause_in
from ..upstream.output import muted

_MAX_LINES = 10
_MAX_CHARACTERS = 900
_BOILERPLATE = re.compile(
    r"\n\s*(While executing|from user code|Developer debug context|For more (details|information)"
    r"|Set TORCH|Caused by:)"
)
_FAILED_PASS = re.compile(r"An error occurred when running the '(\w+)' pass")
_GUARDS = (
    "The usual cause: ExportedProgram.module() adds a submodule that checks the inputs, which "
    "ExecuTorch's passes refuse. Call .module(check_guards=False)."
)
_MAY_NOT_RECUR = (RecursionError, SystemExit, subprocess.SubprocessError)


@contextmanager
def errors_blamed_on(stage: Stage, root: Path, *, mute: bool = True) -> Iterator[None]:
    """Raise a `StageFailure` for whatever goes wrong inside, unless it is our own bug.

    The user's own code runs with `mute=False`, so that `breakpoint()` works in it.
    """
    try:
        with bugs_as_internal_errors(), muted() if mute else nullcontext():
            yield
    except (DelegationSetupError, StageFailure):
        raise
    except (Exception, SystemExit) as error:
        raise StageFailure(_described(stage, error, root)) from error


@contextmanager
def method_named(method: str | None) -> Iterator[None]:
    """Say which of a program's methods a failure inside is of."""
    try:
        yield
    except StageFailure as failure:
        if method is None:
            raise
        named = StageFailure(replace(failure.error, method=method))
        raise named from failure.__cause__


def _described(stage: Stage, error: BaseException, root: Path) -> StageError:
    chain = causes_of(error)
    if tool := next((link for link in chain if isinstance(link, ToolError)), None):
        kind = TransientError if tool.transient else StageError
        return kind(stage=stage, message=str(tool), inconclusive=tool.inconclusive)
    cause = chain[-1]
    message = f"{type(cause).__name__}: {_shortened(str(cause))}"
    if passes := _FAILED_PASS.findall("\n".join(map(str, chain))):
        message += f"\n(raised in {passes[-1]})"
    known = cause_in(message)
    if known == Cause.EXPORT_GUARDS:
        message += f"\n{_GUARDS}"
    frames = [Frame(frame.f_code.co_filename, line) for frame, line in frames_of(error)]
    site = users_site([*frames, *_node_in_work(error), *frames_in(str(cause))], root)
    from_outside = is_from_outside(error)
    is_transient = from_outside or isinstance(cause, _MAY_NOT_RECUR)
    kind = TransientError if is_transient else StageError
    return kind(
        stage=stage,
        message=message,
        cause=known,
        source=site.source,
        source_line=site.line,
        inconclusive=from_outside,
    )


def _node_in_work(error: BaseException) -> list[Frame]:
    """Where the model has the op that a pass was working on. Passes call it `node`."""
    nodes = [frame.f_locals.get("node") for frame, _ in frames_of(error)]
    found = [frame for node in nodes if isinstance(node, Node) and (frame := frame_of(node))]
    return found[-1:]


def _shortened(text: str) -> str:
    text = _BOILERPLATE.split(text)[0].strip()
    lines = [line for line in text.splitlines() if line.strip()]
    short = "\n".join(lines[:_MAX_LINES])[:_MAX_CHARACTERS]
    return short if short == "\n".join(lines) else f"{short} ..."


_NOT_RUN = (
    "The program was not run, so nothing says that it computes the right thing: {}.\n"
    'To judge only where its ops run and what memory they need, set numerics="off".'
)


def not_run(reason: str) -> StageError:
    """The error of a program that the host cannot run, which gets no verdict."""
    return TransientError(stage="numerics", message=_NOT_RUN.format(reason), inconclusive=True)
