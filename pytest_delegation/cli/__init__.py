"""The `pytest-delegation` command. It imports torch only once there is a model to check."""

import os
import sys
from collections.abc import Sequence

from ..core.errors import DelegationSetupError
from ..report.files import withdraw_reports
from .arguments import build_parser, early_report_files
from .check import run_check
from .diff import run_diff
from .mend import run_mend

# The last two are what a shell reports for SIGINT and SIGPIPE.
_PASSED, _FAILED, _MISUSE, _INTERRUPTED, _PIPE_CLOSED = 0, 1, 2, 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(arguments)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain in its last flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED


def _run(arguments: Sequence[str] | None) -> int:
    parser = build_parser()
    try:
        parsed = parser.parse_args(arguments)
    except SystemExit as stop:
        if stop.code:
            withdraw_reports(early_report_files(arguments))
        raise
    try:
        run = {"check": run_check, "mend": run_mend, "diff": run_diff}[parsed.command]
        return _PASSED if run(parsed) else _FAILED
    except DelegationSetupError as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return _MISUSE
    except KeyboardInterrupt:
        print(f"{parser.prog}: interrupted", file=sys.stderr)
        return _INTERRUPTED
