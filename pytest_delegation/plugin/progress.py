"""Carry the progress of cases, and their early failures, to the process that has the terminal."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import pytest

from ..core.progress import Event
from ..report.progress import Display, StreamScreen
from .payload import Payload, payload_from, text_of

_CHANNEL = "delegation_progress"


class Receiver:
    """A plugin of the only process, or of xdist's controller."""

    def __init__(
        self, config: pytest.Config, keep: Callable[[str, Payload], None], *, is_shown: bool
    ) -> None:
        self.keep = keep
        self._is_mid_line = False
        # pytest's capture is suspended while plugins are configured.
        self._display = Display(StreamScreen(sys.stdout, self._ends_a_line)) if is_shown else None
        # By worker, the case that it is running.
        self._cases: dict[object, str] = {}
        if self._display:
            config.add_cleanup(self._display.close)

    def show(self, event: Event) -> None:
        if self._display:
            self._display(event)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        def receive(text: str) -> None:
            match json.loads(text):
                case {"nodeid": nodeid, "payload": payload}:
                    self.keep(nodeid, payload_from(payload))
                case fields:
                    self._cases[node] = fields["case"]
                    self.show(Event(**fields))

        channel = node.workerinput[_CHANNEL] = node.gateway.newchannel()
        channel.setcallback(receive)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if case := self._cases.pop(node, None):
            self.show(Event(case, "end"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self) -> None:
        self._make_way()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self) -> None:
        self._make_way()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if self._display:
            self._display.close()

    def _make_way(self) -> None:
        """pytest is about to write a test's name or its outcome, and no end of the line."""
        self._is_mid_line = True
        if self._display:
            self._display.clear()

    def _ends_a_line(self) -> bool:
        was_mid_line, self._is_mid_line = self._is_mid_line, False
        return was_mid_line


class Sender:
    """What an xdist worker has in the place of a `Receiver`."""

    def __init__(self, workerinput: dict[str, Any]) -> None:
        # The channel is taken out, because other plugins expect only plain data there.
        self._channel = workerinput.pop(_CHANNEL, None)

    def show(self, event: Event) -> None:
        self._send(asdict(event))

    def keep(self, nodeid: str, payload: Payload) -> None:
        self._send({"nodeid": nodeid, "payload": text_of(payload)})

    def _send(self, message: object) -> None:
        if self._channel and not self._channel.isclosed():
            self._channel.send(json.dumps(message))


PROGRESS = pytest.StashKey[Receiver | Sender]()
