"""What a user sees while a case runs. The clock is the test's own."""

import io
import logging
import os
import pty
import threading

import pytest

from pytest_delegation.core import progress
from pytest_delegation.core.progress import Event
from pytest_delegation.report.progress import Display, LoggingScreen, StreamScreen
from pytest_delegation.upstream.global_state import global_state_restored
from pytest_delegation.upstream.output import muted


@pytest.fixture(autouse=True)
def no_case_is_slow():
    """These tests are of the real limits."""


class Watch:
    def __init__(self, screen):
        self.now = 0
        self.display = Display(screen, lambda: self.now)

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.display.tick()


@pytest.fixture
def watch(monkeypatch):
    monkeypatch.setattr(Display, "_keep_ticking", lambda self: None)
    return Watch


def test_a_log_gets_a_line_at_least_every_30_seconds(watch):
    seen = watch(StreamScreen(log := io.StringIO()))
    with progress.watched("test_it", seen.display):
        with progress.stage("lowering"):
            seen.wait(30)
        with progress.trial("trying a clamp"), progress.stage("exporting"):
            progress.tell("What a trial finds is no news.")
            seen.wait(30)
    seen.wait(60)
    assert log.getvalue().splitlines() == [
        "test_it  lowering, 25 s",
        "test_it  trying a clamp: exporting, 50 s",
    ]


def test_news_waits_until_the_case_is_slow_and_is_told_once(watch):
    seen = watch(StreamScreen(log := io.StringIO()))
    for case, seconds in (("quick", 14), ("slow", 15), ("another layout", 15)):
        with progress.watched(case, seen.display):
            progress.tell("It sorts.")
            seen.wait(seconds)
    assert log.getvalue() == "slow\nIt sorts.\n\n"


def test_a_terminal_has_one_line_that_fits_and_is_erased(watch, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    with os.fdopen(theirs, "w") as terminal:
        seen = watch(StreamScreen(terminal))
    for case in ("x" * 100 + "\x1b[31m\n", "other"):
        seen.display(Event(case, "stage", "lowering"))
    seen.wait(40)
    seen.display.close()
    with os.fdopen(ours, "rb", buffering=0) as reader:
        written = b""
        while not written.endswith(b"\r\x1b[K\x1b8"):
            written += reader.read(4096)
    lines = [each.partition("\x1b")[0] for each in written.decode().split("\r")[1:]]
    assert lines[-2].endswith("x[31m  lowering, 40 s (and 1 more)")
    assert (len(lines), max(map(len, lines)), lines[-1]) == (39, 79, "")


def test_the_display_keeps_time_by_itself(monkeypatch):
    monkeypatch.setattr("pytest_delegation.report.progress._SECONDS_BETWEEN_TICKS", 0.001)
    screen, written = StreamScreen(io.StringIO()), threading.Event()
    screen.write = lambda text, is_news: written.set()
    seen = Watch(screen)
    with progress.watched("test_it", seen.display):
        seen.now = 30
        assert written.wait(120)
    seen.display.close()


@pytest.mark.parametrize(("level", "count"), [("INFO", 3), ("WARNING", 2), ("ERROR", 0)])
def test_logging_gets_through_a_check(watch, capfd, caplog, monkeypatch, level, count):
    caplog.set_level(level, "pytest_delegation")
    with open(2, "w", closefd=False) as stderr:
        handlers = [logging.StreamHandler(stderr)]
        monkeypatch.setattr(logging.getLogger("pytest_delegation"), "handlers", handlers)
        seen = watch(LoggingScreen())
        with global_state_restored(), muted(), muted(), progress.watched("Net", seen.display):
            progress.tell("It is 100 % on the CPU.")
            seen.wait(25)
            os.write(2, b"Upstream's chatter\n")
    expected = ["Net", "It is 100 % on the CPU.", "Net  checking, 25 s"]
    assert capfd.readouterr().err.splitlines() == expected[:count]
