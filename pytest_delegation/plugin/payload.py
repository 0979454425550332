"""What travels on pytest's test reports, from a worker to the process that writes the reports."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import pytest

from ..build.case import Case
from ..core.errors import DelegationError, DelegationSetupError
from ..core.faults import Status
from ..core.result import Result
from ..report.failure import signature
from .options import case_parameter

if TYPE_CHECKING:
    from cattrs.preconf.json import JsonConverter

_ATTRIBUTE = "delegation"


@dataclass(frozen=True)
class Payload:
    # The test function's node id, without any parameters.
    test: str
    target: str | None
    layout: str | None
    results: tuple[Result, ...] = ()
    # The position of the entry whose error is all that the report says, if there is one.
    raised: int | None = None

    @property
    def entries(self) -> tuple[Result, ...]:
        return self.results or (
            Result(target=self.target, layout=self.layout, status=Status.NOT_CHECKED),
        )


def payload_of(item: pytest.Item, case: Case | None, results: Sequence[Result] = ()) -> Payload:
    return Payload(
        test=function_id(item),
        target=case.target.id if case else None,
        layout=case.layout if case else None,
        results=tuple(results),
    )


def with_raised(payload: Payload, error: BaseException | None) -> Payload:
    """`error` is one of ours, if the report shows nothing else."""
    for position, result in enumerate(payload.entries):
        if isinstance(error, DelegationError) and error.result is result:
            return replace(payload, raised=position)
    last = payload.entries[-1]
    has_no_verdict = not payload.results or (last.error and last.error.inconclusive)
    if isinstance(error, DelegationSetupError) and has_no_verdict:
        return replace(payload, raised=len(payload.entries) - 1)
    return payload


def attach(report: pytest.TestReport, payload: Payload) -> None:
    setattr(report, _ATTRIBUTE, text_of(payload))
    for result in payload.entries:
        report.user_properties += _junit_properties(result)


def function_id(item: pytest.Item) -> str:
    function: str = getattr(item, "originalname", item.name)
    return f"{item.parent.nodeid}::{function}" if item.parent else function


def detach(report: pytest.TestReport) -> Payload | None:
    if not hasattr(report, _ATTRIBUTE):
        return None
    return payload_from(getattr(report, _ATTRIBUTE))


def text_of(payload: Payload) -> str:
    """One string, because xdist refuses even a subclass of `str` inside a report."""
    return json.dumps(asdict(payload))


def payload_from(text: str) -> Payload:
    return _converter().loads(text, Payload)


@cache
def _converter() -> JsonConverter:
    from cattrs.preconf.json import make_converter

    return make_converter()


def _junit_properties(result: Result) -> list[tuple[str, object]]:
    return [
        ("delegation_target", result.target or ""),
        ("delegation_layout", result.layout or ""),
        ("delegation_status", str(result.status)),
        ("delegation_cpu_ops", " ".join(op.op for op in result.cpu_ops)),
        ("delegation_model", signature(result)),
        ("delegation_reused", str(result.reused).lower()),
        *(("delegation_warning", warning) for warning in result.warnings),
        *(("delegation_warning_code", code) for code in result.warning_codes),
    ]


# xdist's workers tell the controller their marked tests before any of them runs.
# A worker that dies in a fixture has sent no report yet, and an id does not say which part of it is
# the target: a `Backend` can have any name.

_CHANNEL = "delegation_channel"


class AnnouncedCases:
    """The xdist controller's record of the cases that its workers have announced."""

    def __init__(self) -> None:
        self._by_nodeid: dict[str, dict[str, Any]] = {}

    def listen_to(self, node: Any) -> None:
        channel = node.workerinput[_CHANNEL] = node.gateway.newchannel()
        channel.setcallback(lambda text: self._by_nodeid.update(json.loads(text)))

    def payload_for(self, nodeid: str) -> Payload | None:
        fields = self._by_nodeid.get(nodeid)
        return Payload(fields["test"], fields["target"], fields["layout"]) if fields else None


class Announcer:
    """A plugin in each xdist worker that announces its cases to the controller."""

    def __init__(self, workerinput: dict[str, Any]) -> None:
        # The channel is taken out, because other plugins expect only plain data there.
        self._channel = workerinput.pop(_CHANNEL, None)

    # The controller starts to schedule once xdist has told it of the collection.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        cases = {
            item.nodeid: asdict(payload_of(item, parameter.case))
            for item in session.items
            if (parameter := case_parameter(item))
        }
        if self._channel and cases:
            self._channel.send(json.dumps(cases))
