"""Does the program keep the model's state: its buffers, and the outputs that are fed back?"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..build.graphs import shared_buffers
from ..build.producers import Build, SourceBuild
from ..core.findings import FedBack, Findings, UnsharedBuffer
from ..core.warning_codes import CaseWarning, WarningCode
from ..core.wording import how_to_keep_values
from ..execute import pte
from ..execute.graphs.exported import buffers_without_values
from ..execute.graphs.method import own_name
from ..execute.runner import model_outputs
from ..model.model import Method
from .interface import can_be_compared


def check_state(build: Build, findings: Findings) -> Findings:
    if isinstance(build, SourceBuild):
        findings = _with_initial_values(build, findings)
    elif not can_be_compared(build, findings):
        return findings
    model, quantized = build.model, build.quantized
    shared, parsed = shared_buffers(quantized, model), build.program.outline.program
    return replace(
        findings,
        unshared_buffers=_unshared_buffers(parsed, shared, model.buffer_names),
        state=tuple(
            fed_back
            for name, method in model.methods.items()
            for fed_back in _fed_back(method, findings, len(quantized[name].graph.outputs))
        ),
    )


def _with_initial_values(build: SourceBuild, findings: Findings) -> Findings:
    lacking = buffers_without_values(build.program.graphs.values())
    buffers = {own_name(name, build.model.buffer_names): value for name, value in lacking.items()}
    lost = tuple(name for name, value in buffers.items() if value.any())
    warnings = (_zero_buffer_warning(name) for name in buffers if name not in lost)
    return replace(findings, lost_initial_values=lost).with_warnings(*warnings)


def _zero_buffer_warning(name: str) -> CaseWarning:
    return WarningCode.ZERO_BUFFER.saying(
        f"The buffer {name} starts at zero, and the .pte does not say so. Have the firmware "
        f"zero the planned memory, or {how_to_keep_values([name])}."
    )


def _fed_back(method: Method, findings: Findings, output_count: int) -> Iterator[FedBack]:
    """Each output that is fed back, and its input, as the `.pte` states them."""
    interface = findings.interface_of(method.name)
    positions = model_outputs(range(len(interface.program_outputs)), output_count)
    for given, returned in (method.state or {}).items():
        yield FedBack(
            method=method.label,
            input=given,
            output=returned,
            program_output=positions[returned],
            inferred=method.state_is_inferred,
            takes=interface.program_inputs[given],
            returns=interface.program_outputs[positions[returned]],
        )


def _unshared_buffers(
    program: Any, shared: Mapping[str, list[str]], names: Collection[str]
) -> tuple[UnsharedBuffer, ...]:
    places = {
        plan.name: {own_name(name, names): at for name, at in pte.named_buffers(plan).items()}
        for plan in program.execution_plan
    }
    has_arena = bool(pte.shared_arenas(program))
    if has_arena and not any(places.values()):
        # The file does not name its buffers, so only its numbers can show a fault.
        return ()
    found = []
    for buffer, methods in shared.items():
        offsets = {places[method][buffer] for method in methods if buffer in places[method]}
        is_one = has_arena and len(offsets) == 1 and None not in offsets
        found += [
            UnsharedBuffer(buffer=buffer, method=method, is_constant=is_one)
            for method in methods
            if not is_one or buffer not in places[method]
        ]
    return tuple(found)
