"""Collect Vela's figures and TOSA graphs while a program is lowered for an Ethos-U."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from executorch.exir.backend.backend_details import PreprocessResult
from torch.export import ExportedProgram

from ...execute.graphs.exported import delegates_by_method
from ...execute.lowered_graph import LoweredGraphRunner
from ...upstream.arm import (
    compile_again,
    delegates_reported,
    nodes_reported,
    preprocess_through,
    vela_replaced,
)
from ...upstream.blame import call_out
from ...upstream.export_script import copy_of_edge
from ..edge import strip_lowered
from ..target import Lowered, Memo, Workspace
from .commands import check_commands
from .known_faults import bug_report, without_running
from .tosa_runner import TosaDevice, TosaModel
from .vela import Compiled, VelaSession, combine, printed_failure


def lower_with_vela(
    make_edge: Callable[[], Any],
    session: VelaSession,
    workspace: Workspace,
    *,
    scratch_budget: int | None,
    clock_mhz: float | None,
    quantized_io: bool,
    earlier: Lowered | None = None,
) -> Lowered:
    """`earlier` has the same TOSA graphs, so their outputs need not be computed again."""
    try:
        with (
            vela_replaced(session.main),
            nodes_reported(session.note_node),
            delegates_reported(session.note_delegate, scratch_budget),
            _preprocess_memoized(workspace.memo, session),
        ):
            edge = make_edge()
    except (Exception, SystemExit) as error:
        last = {"last_given_to_vela.tosa": session.last_input} if session.last_input else {}
        return Lowered(files=_log_file(session) | last, error=session.crash or error)
    if session.crash:
        return Lowered(files=_log_file(session), error=session.crash)
    delegates = delegates_by_method(edge)
    by_method = {
        name: [session.by_payload[delegate.processed_bytes] for delegate in own]
        for name, own in delegates.items()
    }
    payloads = [delegate.processed_bytes for own in delegates.values() for delegate in own]
    compiled = [each for own in by_method.values() for each in own]
    tosa_files = {f"delegate_{n}.tosa": each.tosa for n, each in enumerate(compiled)}
    lowered = Lowered(
        edge=edge,
        estimates=combine(compiled, clock_mhz) if compiled else None,
        cycles_by_method={n: sum(c.estimate.cycles for c in own) for n, own in by_method.items()},
        costs=[cost for each in compiled for cost in each.costs],
        files=_log_file(session) | tosa_files,
    )
    for number, (each, payload) in enumerate(zip(compiled, payloads, strict=True)):
        if fault := without_running(each, payload):
            # An error that Vela prints is replayed by the `repro.py` of any failed lowering.
            report = {} if each.printed_errors else bug_report(number, each, tensors={})
            lowered = replace(lowered, compiler_fault=fault, files={**lowered.files, **report})
            break
    if failure := printed_failure(compiled):
        return replace(lowered, error=failure)
    graphs = {payload: each.tosa for payload, each in session.by_payload.items()}
    reference = earlier.compiled.reference if earlier else TosaModel(workspace.child)
    try:
        final = strip_lowered(edge) if quantized_io else edge
        runner = LoweredGraphRunner(final, partial(TosaDevice, graphs, reference))
    except Exception as error:
        return replace(lowered, error=error)
    check = partial(check_commands, by_method, reference, workspace.child)
    return replace(
        lowered,
        edge=final,
        host_runner=lambda program: runner,
        check_commands=check,
        compiled=_Delegates(session.by_payload, reference),
    )


@dataclass(frozen=True)
class _Delegates:
    by_payload: dict[bytes, Compiled]
    reference: TosaModel


def recompiled_edge(lowered: Lowered, spec: Any, session: VelaSession) -> Any:
    """A copy of the lowered program, with each delegate's TOSA graph compiled for this spec."""
    edge = copy_of_edge(lowered.edge)
    for delegate in dict.fromkeys(chain(*delegates_by_method(edge).values())):
        compiled = lowered.compiled.by_payload[delegate.processed_bytes]
        session.note_origins(compiled.origins)
        compile_again(delegate, compiled.tosa, spec)
    return edge


@dataclass(frozen=True)
class _Preprocessed:
    """All that compiling one partition leaves."""

    payload: bytes
    compiled: Compiled


def _preprocess_memoized(memo: Memo | None, session: VelaSession) -> AbstractContextManager[Any]:
    """The backend's `preprocess` is a function of its partition and its compile specs."""
    if memo is None:
        return nullcontext()

    def memoized(preprocess: Callable[..., Any], partition: ExportedProgram, specs: Any) -> Any:
        results = []

        def compile_it() -> _Preprocessed | None:
            results.append(result := call_out(preprocess, partition, specs))
            payload = result.processed_bytes
            # Weights that go into a `.ptd` file are more than a payload.
            is_plain = result == PreprocessResult(payload) and not session.crash
            return _Preprocessed(payload, session.by_payload[payload]) if is_plain else None

        arguments = [(spec.key, bytes(spec.value)) for spec in specs]
        if known := memo(partition, arguments, _Preprocessed, compile_it):
            session.by_payload[known.payload] = known.compiled
            return PreprocessResult(known.payload)
        return results[0]

    return preprocess_through(memoized)


def _log_file(session: VelaSession) -> dict[str, bytes]:
    return {"vela.log": session.log.encode(errors="replace")}
