"""The run stage: call the lowered program on the samples, on the host or on a simulator.

Where the host runs a graph in the place of each delegate, the `.pte` itself is run as well.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from ..accuracy.closed_loop import FileCall
from ..backends.target import FileRun, FileSample, HasSimulator, Lowered
from ..case import Case
from ..errors import StageFailure
from ..findings import Findings
from ..numerics.boundary import boundaries_of
from ..numerics.expected import fixed_shapes_assumed
from ..numerics.program_run import (
    WHOLE_RANGE,
    first_difference,
    not_run,
    spanning_the_range,
    with_program_run,
)
from ..programs import Quantized, Script
from ..runtime.calls import Call, NotRunnable, Serialized
from ..session import Session
from ..stage_errors import errors_blamed_on
from ..wording import of_method
from .files import StageFiles
from .lower import compiler_fault

_SIMULATOR_DISAGREES = (
    "The simulator and the host's run of the NPU's commands disagree: {}. The verdict goes by the "
    "simulator. Please report this to pytest-delegation, with the case's artifacts."
)


@dataclass(frozen=True)
class Outputs:
    findings: Findings
    # One for each sample, as if the program took and returned floats. None if it was not run.
    calls: list[Call] | None = None


def run(
    program: Serialized,
    lowered: Lowered,
    quantized: Mapping[str, Quantized],
    script: Script,
    case: Case,
    session: Session,
    files: StageFiles,
) -> Outputs:
    findings = program.findings
    if script.failure:
        raise StageFailure(script.failure, findings)
    # With a buffer that the methods do not share, wrong numbers would only hide the cause.
    if not script.turns or not findings.uses_the_device or findings.unshared_buffers:
        return Outputs(findings)
    runnable = {name: each.runnable for name, each in quantized.items()}
    boundaries = boundaries_of(runnable, findings)
    with (
        errors_blamed_on("numerics", session.root, findings),
        fixed_shapes_assumed(*runnable.values()),
    ):
        if reason := lowered.why_not_run():
            return Outputs(not_run(findings, reason))
        samples = [
            FileSample(turn.name, turn.method, boundaries[turn.method].quantized(turn.leaves))
            for turn in script.turns
        ]
        if case.options.numerics == "fvp":
            calls = _simulated(program, [each.inputs for each in samples], case, session, files)
        else:
            assert lowered.run_on_host is not None
            calls = lowered.run_on_host(program, [(each.method, each.inputs) for each in samples])
        # The case fails for these already, and such a file's numbers would mean nothing.
        if lowered.run_file and not (findings.device_faults or findings.lost_initial_values):
            made_up = []
            for name, each in runnable.items():
                leaves = next(turn.leaves for turn in script.turns if turn.method == name)
                inputs = boundaries[name].quantized(spanning_the_range(each, leaves))
                title = of_method(WHOLE_RANGE, name if findings.methods else None)
                made_up.append(FileSample(title, name, inputs, is_made_up=True))
            ran = lowered.run_file(program, [*samples, *made_up])
            files.keep(ran.files)
            findings = _with_run_of_file(program, ran, samples, calls, case, session)
        pairs = zip(samples, calls, strict=True)
        return Outputs(findings, [boundaries[s.method].dequantized(call) for s, call in pairs])


def for_closed_loop(
    program: Serialized, outputs: Outputs, quantized: Mapping[str, Quantized], session: Session
) -> FileCall | None:
    """The `.pte` itself, if it has state that is fed back, and has been seen to run."""
    from ..backends.on_host import HostProgram

    findings = outputs.findings
    is_broken = findings.device_faults or findings.wrong_run or findings.lost_initial_values
    if not findings.state or outputs.calls is None or is_broken:
        return None
    if (ran := findings.program_run) and (ran.matches is None or ran.skipped_kernels):
        return None
    boundaries = boundaries_of({name: each.runnable for name, each in quantized.items()}, findings)
    with errors_blamed_on("numerics", session.root, findings):
        try:
            host = HostProgram(program.opened(), session.child)
        except NotRunnable:
            return None

    def call(method: str, leaves: Sequence[Any]) -> list[Any]:
        boundary = boundaries[method]
        return boundary.dequantized(Call(host.run(method, boundary.quantized(leaves)))).outputs

    return call


def _with_run_of_file(
    program: Serialized,
    ran: FileRun,
    samples: Sequence[FileSample],
    calls: Sequence[Call],
    case: Case,
    session: Session,
) -> Findings:
    """`calls` are those of the lowered graph or of the simulator, one for each sample."""
    findings, run = program.findings, ran.run
    if run.matches is None and case.options.numerics == "fvp":
        # The simulator has run the file.
        return replace(findings, program_run=run)
    if run.matches is None or (run.matches and run.skipped_kernels):
        return with_program_run(findings, run)
    difference = _first_difference(program, ran, samples, calls, session)
    if case.options.numerics == "fvp":
        run = replace(run, simulator_agrees=not difference)
        if difference:
            findings = findings.with_warnings(_SIMULATOR_DISAGREES.format(difference))
    elif run.matches and difference:
        run = replace(run, matches=False, max_steps=None, problem=f"{difference}.", at_fault="file")
    findings = replace(findings, program_run=run)
    if findings.wrong_run:
        return replace(findings, compiler_fault=compiler_fault(ran.miscompiled, session.root))
    return findings


def _first_difference(
    program: Serialized,
    ran: FileRun,
    samples: Sequence[FileSample],
    calls: Sequence[Call],
    session: Session,
) -> str | None:
    from ..backends.on_host import rounding_limits

    @cache
    def limits() -> list[list[float]]:
        # Without CPU ops nothing rounds otherwise, and wrong commands may not run to their end.
        if not (program.findings.cpu_ops and ran.run.matches):
            return [[0.0] * len(ran.outputs.get(each.name, ())) for each in samples]
        made = [(each.method, each.inputs) for each in samples]
        return rounding_limits(program.opened(), session.child, made)

    def limits_of(number: int) -> list[float]:
        return limits()[number]

    for number, (sample, call) in enumerate(zip(samples, calls, strict=True)):
        if sample.name not in ran.outputs:
            return f"only the simulator got to the end, on {sample.name}"
        outputs = ran.outputs[sample.name]
        if words := first_difference(call.outputs, outputs, partial(limits_of, number)):
            return f"{words}, on {sample.name}"
    return None


def _simulated(
    program: Serialized, inputs: list[list[Any]], case: Case, session: Session, files: StageFiles
) -> list[Call]:
    assert isinstance(case.target, HasSimulator)
    simulator = case.target.find_simulator(session.options)
    try:
        return [Call(simulator(program, each)) for each in inputs]
    finally:
        files.keep({"fvp.log": simulator.log.encode()})
