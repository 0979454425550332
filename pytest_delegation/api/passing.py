"""Turn a result that does not pass into the error that fails its test."""

from ..records.errors import DelegationError
from ..records.result import Result
from ..report.failure import describe_failure, describe_strict_failure


def require_passed(result: Result, *, strict: bool) -> None:
    __tracebackhide__ = True
    if result.status != "delegated":
        raise DelegationError(describe_failure(result), result)
    if strict and result.warnings:
        raise DelegationError(describe_strict_failure(result), result)
