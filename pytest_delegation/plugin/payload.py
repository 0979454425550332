"""What travels on pytest's test reports, from a worker to the process that writes the reports."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from typing import TYPE_CHECKING

import pytest

from ..engine.case import Case
from ..records.result import Result
from ..report.failure import signature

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

    @property
    def entries(self) -> tuple[Result, ...]:
        return self.results or (
            Result(target=self.target, layout=self.layout, status="not_checked"),
        )


def payload_of(item: pytest.Item, case: Case | None, results: Sequence[Result] = ()) -> Payload:
    return Payload(
        test=function_id(item),
        target=case.target.id if case else None,
        layout=case.layout if case else None,
        results=tuple(results),
    )


def attach(report: pytest.TestReport, payload: Payload) -> None:
    # One string, because xdist refuses even a subclass of `str` inside a report.
    setattr(report, _ATTRIBUTE, json.dumps(asdict(payload)))
    for result in payload.entries:
        report.user_properties += _junit_properties(result)


def function_id(item: pytest.Item) -> str:
    function: str = getattr(item, "originalname", item.name)
    return f"{item.parent.nodeid}::{function}" if item.parent else function


def detach(report: pytest.TestReport) -> Payload | None:
    if not hasattr(report, _ATTRIBUTE):
        return None
    return _converter().loads(getattr(report, _ATTRIBUTE), Payload)


@cache
def _converter() -> JsonConverter:
    from cattrs.preconf.json import make_converter

    return make_converter()


def _junit_properties(result: Result) -> list[tuple[str, object]]:
    return [
        ("delegation_target", result.target or ""),
        ("delegation_layout", result.layout or ""),
        ("delegation_status", result.status),
        ("delegation_cpu_ops", " ".join(op.op for op in result.cpu_ops)),
        ("delegation_model", signature(result)),
        ("delegation_reused", str(result.reused).lower()),
        *(("delegation_warning", warning) for warning in result.warnings),
    ]
