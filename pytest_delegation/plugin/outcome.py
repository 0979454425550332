"""Correct what pytest has made of a test: its text, and an outcome that hides a missing check."""

from typing import Any

import pytest

from ..core.errors import DelegationError, DelegationSetupError

_HIDDEN = "The test hid a setup error, or a check that came to no verdict:"
_NOT_EXCUSED = "xfail does not excuse a check that came to no verdict."


def show_diagnosis_alone(report: pytest.TestReport, call: pytest.CallInfo[Any]) -> object:
    """Drop the traceback through the plugin, which would bury the diagnosis. Returns the rest."""
    if call.excinfo and isinstance(call.excinfo.value, DelegationError | DelegationSetupError):
        report.longrepr = bare = call.excinfo.getrepr(style="value", chain=False)
        if bare.reprcrash and isinstance(call.excinfo.value, DelegationError):
            bare.reprcrash.message = str(call.excinfo.value)
        return bare
    return None


def fail_without_verdict(
    report: pytest.TestReport, call: pytest.CallInfo[Any], undecided: BaseException | None
) -> None:
    """A test may expect or catch a model's failure, but not that of the check itself."""
    raised = call.excinfo.value if call.excinfo else None
    if isinstance(raised, DelegationSetupError):
        undecided = raised
    if undecided is None:
        return
    if undecided is not raised:
        hidden = f"{_HIDDEN}\n{type(undecided).__name__}: {undecided}"
        report.longrepr = f"{report.longrepr}\n\n{hidden}" if raised and report.failed else hidden
    elif hasattr(report, "wasxfail"):
        report.sections.append(("delegation", _NOT_EXCUSED))
    report.outcome = "failed"
    vars(report).pop("wasxfail", None)
