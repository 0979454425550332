"""The run stage: call the lowered program on the samples, on the host or on a simulator.

Where the host runs a graph in the place of each delegate, the `.pte` itself is run as well.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..accuracy.closed_loop import FileCall
from ..backends.target import FileRun, FileSample, HasSimulator, Lowered
from ..case import Case
from ..errors import StageFailure
from ..findings import Findings
from ..numerics.boundary import boundaries_of
from ..numerics.expected import fixed_shapes_assumed
from ..numerics.program_run import WHOLE_RANGE, first_difference, spanning_the_range
from ..programs import Quantized, Script
from ..runtime.calls import Call, NotRunnable, Serialized
from ..session import Session
from ..stage_errors import errors_blamed_on
from ..wording import of_method
from .files import StageFiles
from .lower import compiler_fault

_NOT_COMPARED = (
    "No numbers were compared: {}. So a pass says nothing about what the lowered program "
    'computes. Set numerics="off" to accept that.'
)
_FILE_NOT_RUN = (
    "The .pte itself was not run: {}. So a pass speaks for the lowered graph, and not for the "
    "commands that were compiled from it. Please report this to pytest-delegation."
)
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
            return Outputs(findings.with_warnings(_NOT_COMPARED.format(reason)))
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
            others = {each.name: call for each, call in zip(samples, calls, strict=True)}
            findings = _with_run_of_file(findings, ran, others, case, session)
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
    if findings.program_run and findings.program_run.matches is None:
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
    findings: Findings, ran: FileRun, others: Mapping[str, Call], case: Case, session: Session
) -> Findings:
    """`others` are the calls of the lowered graph or of the simulator, by their samples' names."""
    run = ran.run
    if run.matches is None:
        return replace(findings, program_run=run).with_warnings(_FILE_NOT_RUN.format(run.problem))
    difference = None
    for name, call in others.items():
        words: str | None = "only the simulator got to the end"
        if name in ran.outputs:
            has_cpu_ops = bool(findings.cpu_ops)
            words = first_difference(call.outputs, ran.outputs[name], has_cpu_ops=has_cpu_ops)
        difference = difference or (words and f"{words}, on {name}")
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


def _simulated(
    program: Serialized, inputs: list[list[Any]], case: Case, session: Session, files: StageFiles
) -> list[Call]:
    assert isinstance(case.target, HasSimulator)
    simulator = case.target.find_simulator(session.options)
    try:
        return [Call(simulator(program, each)) for each in inputs]
    finally:
        files.keep({"fvp.log": simulator.log.encode()})
