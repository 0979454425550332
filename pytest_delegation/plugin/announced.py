"""xdist's workers tell the controller their marked tests before any of them runs.

A worker that dies in a fixture has sent no report yet, and an id does not say which part of it is
the target: a `Backend` can have any name.
"""

import json
from dataclasses import asdict
from typing import Any

import pytest

from .marked_test import case_parameter
from .payload import Payload, payload_of

_CHANNEL = "delegation_channel"


class AnnouncedCases:
    """The controller's side."""

    def __init__(self) -> None:
        self._by_nodeid: dict[str, dict[str, Any]] = {}

    def listen_to(self, node: Any) -> None:
        channel = node.workerinput[_CHANNEL] = node.gateway.newchannel()
        channel.setcallback(lambda text: self._by_nodeid.update(json.loads(text)))

    def payload_for(self, nodeid: str) -> Payload | None:
        fields = self._by_nodeid.get(nodeid)
        return Payload(fields["test"], fields["target"], fields["layout"]) if fields else None


class Announcer:
    """The worker's side."""

    def __init__(self, workerinput: dict[str, Any]) -> None:
        # It is taken out, because other plugins expect only plain data there.
        self._channel = workerinput.pop(_CHANNEL, None)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        cases = {
            item.nodeid: asdict(payload_of(item, parameter.case))
            for item in session.items
            if (parameter := case_parameter(item))
        }
        if self._channel and cases:
            self._channel.send(json.dumps(cases))
