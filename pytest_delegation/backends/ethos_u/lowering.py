"""Collect Vela's figures and TOSA graphs while a program is lowered for an Ethos-U."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from executorch.backends.arm import arm_vela
from executorch.backends.arm.ethosu import EthosUBackend
from executorch.backends.arm.tosa import backend as tosa_backend
from torch.fx import Node

from ...graphs.exported import called_op
from ...isolation.blame import call_out
from ...isolation.child import Child
from ...placement.graph import delegates_by_method
from ...runtime.interpreter import runner_on
from ..edge import strip_lowered
from ..target import Lowered
from .bug_report import bug_report
from .known_faults import without_running
from .program_run import run_file
from .tosa_runner import ReferenceModel, TosaDevice
from .vela import VelaSession, combine, printed_failure


def lower_with_vela(
    make_edge: Callable[[], Any],
    session: VelaSession,
    child: Child,
    *,
    scratch_budget: int | None,
    clock_mhz: float | None,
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
            lowered = replace(lowered, miscompiled=fault, files={**lowered.files, **report})
            break
    if failure := printed_failure(compiled):
        return replace(lowered, error=failure)
    graphs = {payload: each.tosa for payload, each in session.by_payload.items()}
    reference = ReferenceModel(child)
    try:
        final = strip_lowered(edge) if quantized_io else edge
        runner = runner_on(partial(TosaDevice, graphs, reference), final)
    except Exception as error:
        return replace(lowered, error=error)
    on_host = partial(run_file, by_method, reference, child)
    return replace(lowered, edge=final, run_on_host=runner, run_file=on_host)


def _log_file(session: VelaSession) -> dict[str, bytes]:
    return {"vela.log": session.log.encode(errors="replace")}


# The places at which the Arm backend's work is intercepted on its way to Vela.

# A key of our own, which passes carry along and none acts on.
_ORIGIN_KEY = "pytest_delegation_origin"
_ORIGIN = ("nn_module_stack", "stack_trace", "torch_fn")


def vela_replaced(main: Callable[[list[str]], None]) -> AbstractContextManager[Any]:
    """Have the backend call `main` in place of Vela's own, for probes too."""
    return patch.object(arm_vela, "vela", SimpleNamespace(main=main))


@contextmanager
def nodes_reported(report: Callable[[Node], None]) -> Iterator[None]:
    """Call `report(node)` for each node that the backend has written into a TOSA graph.

    A lookup table does not know which activation it stands for, so that is noted as it replaces it.
    """
    write, replace_uses = tosa_backend.process_call_function, Node.replace_all_uses_with

    def replace_and_note(old: Node, replace_with: Node, *args: Any, **kwargs: Any) -> Any:
        users = call_out(replace_uses, old, replace_with, *args, **kwargs)
        is_tosa = called_op(replace_with).startswith("tosa.")
        if is_tosa and "nn_module_stack" not in replace_with.meta:
            replace_with.meta[_ORIGIN_KEY] = {k: old.meta[k] for k in _ORIGIN if k in old.meta}
        return users

    def write_and_report(node: Node, *args: Any, **kwargs: Any) -> None:
        call_out(write, node, *args, **kwargs)
        node.meta.update(node.meta.get(_ORIGIN_KEY, {}))
        report(node)

    with (
        patch.object(Node, "replace_all_uses_with", replace_and_note),
        patch.object(tosa_backend, "process_call_function", write_and_report),
    ):
        yield


def delegates_reported(
    report: Callable[[bytes], None], scratch_budget: int | None = None
) -> AbstractContextManager[Any]:
    """Call `report(payload)` right after Vela has compiled a delegate.

    The backend would raise for a delegate over `scratch_budget`. The gate says more about it.
    """
    compile_tosa = EthosUBackend._compile_tosa_flatbuffer

    def compile_and_report(tosa: bytes, compile_spec: Any) -> Any:
        if scratch_budget and getattr(compile_spec, "max_scratch_size", None) == scratch_budget:
            # The backend made this spec for this call alone.
            compile_spec.max_scratch_size = None
        compiled = call_out(compile_tosa, tosa, compile_spec)
        # Up to ExecuTorch 1.4, the result is plain bytes.
        report(getattr(compiled, "processed_bytes", compiled))
        return compiled

    return patch.object(EthosUBackend, "_compile_tosa_flatbuffer", staticmethod(compile_and_report))
