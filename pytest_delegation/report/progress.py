"""Show the progress of slow cases: on a live line, as lines of a log, or through `logging`."""

import logging
import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TextIO

from ..core.progress import Event
from ..upstream.output import unmuted

# A case that ends sooner than this leaves nothing in the output.
QUICK_SECONDS = 15.0
SECONDS_BETWEEN_LINES = 25.0
_SECONDS_BEFORE_LIVE = 3.0
_SECONDS_BETWEEN_TICKS = 0.5


class Screen(ABC):
    # Whether it can redraw a line.
    is_live = False

    @abstractmethod
    def write(self, text: str, *, is_news: bool) -> None: ...

    def draw(self, line: str) -> None:  # noqa: B027
        """Replace the live line. An empty one removes it."""

    def close(self) -> None:  # noqa: B027
        pass


@dataclass
class _Running:
    began: float
    # When it last got a line of the log.
    logged: float
    stage: str = ""
    held_news: list[str] = field(default_factory=list)


class Display:
    """A thread of its own keeps time, since one stage can take minutes."""

    def __init__(self, screen: Screen, clock: Callable[[], float] = time.monotonic) -> None:
        self._screen, self._clock = screen, clock
        self._running: dict[str, _Running] = {}
        # The layouts of one model have the same news.
        self._told: set[str] = set()
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_ticking, name="delegation", daemon=True)

    def __call__(self, event: Event) -> None:
        with self._lock:
            now = self._clock()
            running = self._running.setdefault(event.case, _Running(now, now))
            if event.kind == "end":
                del self._running[event.case]
                self.clear()
            elif event.kind == "news":
                running.held_news.append(event.text)
                self.tick()
            else:
                running.stage = event.text
            if self._thread.ident is None:
                self._thread.start()

    def tick(self) -> None:
        with self._lock:
            now = self._clock()
            for case, running in self._running.items():
                if now - running.began >= QUICK_SECONDS:
                    self._tell(case, running)
                if not self._screen.is_live and now - running.logged >= SECONDS_BETWEEN_LINES:
                    running.logged = now
                    self._screen.write(_status(case, running, now), is_news=False)
            slow = [
                (c, r) for c, r in self._running.items() if now - r.began >= _SECONDS_BEFORE_LIVE
            ]
            if slow:
                others = f" (and {len(slow) - 1} more)" * (len(slow) > 1)
                self._screen.draw(_status(*slow[0], now) + others)

    def clear(self) -> None:
        """Call it before others write to the screen."""
        with self._lock:
            self._screen.draw("")

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._running.clear()
            self.clear()
            self._screen.close()

    def _tell(self, case: str, running: _Running) -> None:
        for news in running.held_news:
            if news not in self._told:
                self._told.add(news)
                self._screen.write(f"{case}\n{news}", is_news=True)
        running.held_news.clear()

    def _keep_ticking(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_TICKS):
            self.tick()


def _status(case: str, running: _Running, now: float) -> str:
    return f"{case}  {running.stage}, {now - running.began:.0f} s"


# Make room below the cursor, and save its place. Draw there, erase the rest, and return.
_BELOW_THE_CURSOR = "\x1bD\x1bM\x1b7\x1b[B\r{}\x1b[K\x1b8"


class StreamScreen(Screen):
    """The stream as it is now. Capturing and muting later redirect its descriptor."""

    def __init__(self, stream: TextIO, is_mid_line: Callable[[], bool] = lambda: False) -> None:
        self._stream, self._is_copy, self._is_mid_line = stream, False, is_mid_line
        with suppress(OSError, ValueError):
            copy = os.dup(stream.fileno())
            self._stream = os.fdopen(copy, "w", encoding=stream.encoding, errors="backslashreplace")
            self._is_copy = True
        self.is_live = stream.isatty() and os.environ.get("TERM") != "dumb"
        self._drawn = ""

    def write(self, text: str, *, is_news: bool) -> None:
        self.draw("")
        self._put("\n" * self._is_mid_line() + text + "\n" * (1 + is_news))

    def draw(self, line: str) -> None:
        if self.is_live and line != self._drawn:
            self._drawn = line
            # A line that wraps could not be erased. Its end says the most.
            width = 80
            with suppress(OSError, ValueError):
                width = os.get_terminal_size(self._stream.fileno()).columns or width
            self._put(_BELOW_THE_CURSOR.format("".join(filter(str.isprintable, line))[1 - width :]))

    def close(self) -> None:
        if self._is_copy:
            with suppress(OSError):
                self._stream.close()

    def _put(self, text: str) -> None:
        # A reader that has gone must not change a verdict.
        with suppress(OSError, ValueError):
            self._stream.write(text)
            self._stream.flush()


class LoggingScreen(Screen):
    """The logger `pytest_delegation`, as it is set up now.

    A check turns logging off, and importing ExecuTorch changes the root logger.
    """

    def __init__(self) -> None:
        logger = self._logger = logging.getLogger("pytest_delegation")
        self._levels = [
            each for each in (logging.INFO, logging.WARNING) if logger.isEnabledFor(each)
        ]
        self._handlers = list(logger.handlers)
        while logger.propagate and logger.parent:
            logger = logger.parent
            self._handlers += logger.handlers
        if not self._handlers:
            # This is what `logging` does for a program that has not set it up.
            self._handlers = [logging.StreamHandler(sys.stderr)]
            self._handlers[0].setLevel(logging.WARNING)

    def write(self, text: str, *, is_news: bool) -> None:
        level = logging.WARNING if is_news else logging.INFO
        record = self._logger.makeRecord(self._logger.name, level, __file__, 0, text, (), None)
        if level in self._levels and self._logger.filter(record):
            with unmuted():
                for handler in (each for each in self._handlers if level >= each.level):
                    handler.handle(record)
