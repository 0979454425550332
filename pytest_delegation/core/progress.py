"""Say what a case is doing, while it does it. `report/progress.py` shows that to the user."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Literal

from .result import Result


@dataclass(frozen=True)
class Event:
    case: str
    # A "stage" holds until the next. "news" is what is known before the case has ended.
    kind: Literal["stage", "news", "end"]
    text: str = ""


Listener = Callable[[Event], None]


def ignore(anything: object) -> None:
    pass


class OutOfTime(BaseException):
    """A trial has outlasted its search. No handler of a stage's errors may take this for one."""


@dataclass(frozen=True)
class _Activity:
    case: str = ""
    listener: Listener = ignore
    # Puts a failure into the report files.
    keep: Callable[[Result], None] = ignore
    stage: str = "checking"
    # What a trial is for, and when its search ends.
    trial: str = ""
    deadline: float = math.inf

    def send(self) -> None:
        self.listener(Event(self.case, "stage", ": ".join(filter(None, (self.trial, self.stage)))))


_current = ContextVar("activity", default=_Activity())  # noqa: B039


@contextmanager
def watched(
    case: str, listener: Listener, keep: Callable[[Result], None] = ignore
) -> Iterator[None]:
    token = _current.set(activity := _Activity(case, listener, keep))
    try:
        activity.send()
        yield
    finally:
        _current.reset(token)
        listener(Event(case, "end"))


def stage(name: str) -> AbstractContextManager[None]:
    """Raises `OutOfTime` in a trial whose search has ended."""
    require_time()
    return _changed_to(replace(_current.get(), stage=name))


def trial(purpose: str, deadline: float = math.inf) -> AbstractContextManager[None]:
    """What a trial finds is no news of the case. `deadline` is a value of `time.monotonic`."""
    return _changed_to(replace(_current.get(), trial=purpose, stage="", deadline=deadline))


def require_time() -> None:
    if time.monotonic() > _current.get().deadline:
        raise OutOfTime


def tell(news: str) -> None:
    if not (activity := _current.get()).trial:
        activity.listener(Event(activity.case, "news", news))


def tell_failure(result: Result, described: str) -> None:
    """Whatever ends the process from now on, the user has the failure."""
    _current.get().keep(result)
    tell(described)


@contextmanager
def _changed_to(activity: _Activity) -> Iterator[None]:
    token = _current.set(activity)
    try:
        activity.send()
        yield
    finally:
        _current.reset(token)
        _current.get().send()
