"""The test in which `assert_fully_delegated` is called. The plugin says which, if pytest runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..backends.protocol import Target
from ..records.policy import Policy
from ..records.result import Result


@dataclass(frozen=True, kw_only=True)
class RunningTest:
    # What the reports list for it.
    results: list[Result] = field(default_factory=list)
    # Those of wider-scoped fixtures, if there is a baseline. Whether a test has any depends on
    # which tests ran before it, so they must not shift the numbers of its own.
    shared_results: list[Result] = field(default_factory=list)
    strict: bool = False
    against_baseline: Callable[[Result], Result] | None = None
    # Those of its case, if it is marked.
    target: Target | None = None
    policy: Policy = field(default_factory=Policy)


# A test can run pytest itself. No context variable, so that a test's threads see it too.
_stack: list[RunningTest] = []


@contextmanager
def running(test: RunningTest) -> Iterator[None]:
    _stack.append(test)
    try:
        yield
    finally:
        _stack.pop()


def running_test() -> RunningTest:
    """Outside any test, one that nobody reads."""
    return _stack[-1] if _stack else RunningTest()
