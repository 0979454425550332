"""The run stage: call the lowered program on the samples, on the host or on a simulator."""

from dataclasses import dataclass
from typing import Any

from ..backends.target import HasSimulator, Lowered
from ..case import Case
from ..errors import StageFailure
from ..findings import Findings
from ..numerics.boundary import Boundary
from ..numerics.expected import Expected, fixed_shapes_assumed
from ..programs import Quantized
from ..runtime.calls import Call, Serialized
from ..session import Session
from ..stage_errors import errors_blamed_on
from .files import StageFiles

_NOT_COMPARED = (
    "No numbers were compared: {}. So a pass says nothing about what the lowered program "
    'computes. Set numerics="off" to accept that.'
)


@dataclass(frozen=True)
class Outputs:
    findings: Findings
    # One for each sample, as if the program took and returned floats. None if it was not run.
    calls: list[Call] | None = None


def run(
    program: Serialized,
    lowered: Lowered,
    quantized: Quantized,
    expected: Expected,
    case: Case,
    session: Session,
    files: StageFiles,
) -> Outputs:
    findings = program.findings
    if expected.failure:
        raise StageFailure(expected.failure, findings)
    if not expected.samples or not findings.uses_the_device:
        return Outputs(findings)
    boundary = Boundary.of(quantized.runnable, findings.program_inputs, findings.program_outputs)
    with (
        errors_blamed_on("numerics", session.root, findings),
        fixed_shapes_assumed(quantized.runnable),
    ):
        if reason := lowered.why_not_run():
            return Outputs(findings.with_warnings(_NOT_COMPARED.format(reason)))
        inputs = [boundary.quantized(sample.leaves) for sample in expected.samples]
        if case.options.numerics == "fvp":
            calls = _simulated(program, inputs, case, session, files)
        else:
            assert lowered.run_on_host is not None
            calls = lowered.run_on_host(program, inputs)
        return Outputs(findings, [boundary.dequantized(call) for call in calls])


def _simulated(
    program: Serialized, inputs: list[list[Any]], case: Case, session: Session, files: StageFiles
) -> list[Call]:
    assert isinstance(case.target, HasSimulator)
    simulator = case.target.find_simulator(session.options)
    try:
        return [Call(simulator(program, each)) for each in inputs]
    finally:
        files.keep({"fvp.log": simulator.log.encode()})
