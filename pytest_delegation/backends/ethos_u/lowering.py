"""Collect Vela's figures and TOSA graphs while a program is lowered for an Ethos-U."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ...graphs.lowered import delegate_calls, delegate_of
from ...isolation.child import Child
from ..interpreter import runner_on
from ..protocol import Lowered
from ..quantized_io import strip_lowered
from .patches import delegates_reported, nodes_reported, vela_replaced
from .tosa_runner import TosaDevice
from .vela import VelaSession, combine, printed_failure


def lower_with_vela(
    make_edge: Callable[[], Any],
    session: VelaSession,
    child: Child,
    *,
    scratch_budget: int | None,
    quantized_io: bool,
) -> Lowered:
    try:
        with (
            vela_replaced(session.main),
            nodes_reported(session.note_node),
            delegates_reported(session.note_delegate, scratch_budget),
        ):
            edge = make_edge()
    except (Exception, SystemExit) as error:
        last = {"last_given_to_vela.tosa": session.last_input} if session.last_input else {}
        return Lowered(files=_log_file(session) | last, error=session.crash or error)
    if session.crash:
        return Lowered(files=_log_file(session), error=session.crash)
    calls = delegate_calls(edge.exported_program().graph_module)
    compiled = [session.by_payload[delegate_of(call).processed_bytes] for call in calls]
    tosa_files = {f"delegate_{n}.tosa": each.tosa for n, each in enumerate(compiled)}
    lowered = Lowered(
        edge=edge,
        estimates=combine(compiled) if compiled else None,
        costs=[cost for each in compiled for cost in each.costs],
        files=_log_file(session) | tosa_files,
    )
    if failure := printed_failure(compiled):
        return replace(lowered, error=failure)
    graphs = {payload: each.tosa for payload, each in session.by_payload.items()}
    try:
        final = strip_lowered(edge) if quantized_io else edge
        runner = runner_on(partial(TosaDevice, graphs, child), final.exported_program())
    except Exception as error:
        return replace(lowered, error=error)
    return replace(lowered, edge=final, run_on_host=runner)


def _log_file(session: VelaSession) -> dict[str, bytes]:
    return {"vela.log": session.log.encode(errors="replace")}
