"""The story of a case that comes with its finished program, which is held against the model."""

from dataclasses import replace
from functools import cache, partial

from .accuracy.measure import accuracy_of_program, as_of_converted
from .accuracy.metric import with_metric
from .accuracy.same_model import SameModel, Subject
from .backends.on_host import HostProgram
from .backends.target import HasSimulator
from .case import Case
from .errors import StageFailure, ToolError
from .findings import AgainstModel, Findings, TransientError
from .model import ModelUnderTest
from .numerics.expected import fixed_shapes_assumed
from .numerics.program_run import first_difference
from .pipeline.as_model import NotTheSame, ProgramAsModel
from .pipeline.files import StageFiles
from .pipeline.finished import findings_of
from .pipeline.shortcuts import shortcuts, with_room_on_the_stack
from .pipeline.twin import (
    other_twin,
    quantized_anew,
    telling_samples,
    with_probes,
    with_varied_data,
)
from .programs import Quantized
from .result import Result
from .runtime.calls import Serialized
from .session import Session
from .stage_errors import errors_blamed_on
from .verdict import judge_case

_NOT_RUN = (
    "{} cannot be held against the model, because it does not run on the host: {}. "
    "Check it with assert_fully_delegated, and the model without program."
)


@with_room_on_the_stack
def run_program(given: ModelUnderTest, case: Case, session: Session, files: StageFiles) -> Result:
    """Nothing is lowered, so a failure gets no fixes."""
    assert given.program is not None
    files.keep({"model.pte": given.program.pte})
    # A file has no layout. So all cases of a test come to the same findings, and share them.
    model = given.on(case.target).in_layout(case.target.traits.best_layout)
    with session.cache_for(model, case) as cache, shortcuts():
        findings = cache.before_export()
        if findings is None:
            findings = _findings(model, case, session)
            cache.store(findings)
    return judge_case(findings, given, case)


def _findings(model: ModelUnderTest, case: Case, session: Session) -> Findings:
    program, findings = model.program, Findings()
    assert program is not None
    try:
        with errors_blamed_on("numerics", session.root):
            findings = findings_of(
                *(program, case.target, session.child, session.root),
                quantized_io=model.recipe.quantized_io,
                runs=True,
            )
        run = findings.program_run
        if run is None or findings.wrong_run:
            return findings
        if run.matches is None:
            message = _NOT_RUN.format(program.name, run.problem)
            error = TransientError(stage="numerics", message=message, inconclusive=True)
            return replace(findings, error=error, warnings=findings.warnings[:-1])
        return _against_the_model(findings, model, case, session)
    except StageFailure as failure:
        return replace(findings, error=failure.error)


def _against_the_model(
    findings: Findings, model: ModelUnderTest, case: Case, session: Session
) -> Findings:
    program = model.program
    assert program is not None
    for_twin = with_varied_data(model)
    quantized = quantized_anew(for_twin, case, session)
    twin = quantized.runnable
    with errors_blamed_on("numerics", session.root), fixed_shapes_assumed(twin):
        try:
            outputs = twin.values_of(model.example.leaves, twin.outputs)
            host = HostProgram(program, session.child)
            as_model = ProgramAsModel(program, host, model.example.leaves, outputs)
            subject = Subject(program.name, as_model.first_call, as_model.takes, as_model.returns)
            verdict = _is_it_this_model(subject, quantized, for_twin, case, session)
        except NotTheSame as difference:
            verdict = AgainstModel(program=program.name, matches=False, problem=str(difference))
        findings = replace(findings, against_model=verdict)
        if verdict.problem:
            return findings
        if case.options.numerics == "fvp":
            findings = _with_simulator(findings, as_model, host, model, case, session)
        if quantized.reference is None:
            quantized = replace(quantized, float_program=twin)
        accuracy = accuracy_of_program(quantized.reference or twin, as_model.first_call, model)
        if quantized.unrounded:
            accuracy = as_of_converted(accuracy, twin, model)
    findings = replace(findings, accuracy=accuracy)
    if model.metric is None:
        return findings
    as_model.reset()
    return with_metric(findings, quantized, model, session.root, as_model.next_call)


def _is_it_this_model(
    subject: Subject, quantized: Quantized, model: ModelUnderTest, case: Case, session: Session
) -> AgainstModel:
    float_program, twin = quantized.float_program, quantized.runnable
    per_tensor = cache(partial(other_twin, model, case, session))
    verdict = SameModel(subject, float_program, twin, telling_samples(model)).verdict([per_tensor])
    if verdict.matches and (probed := with_probes(model, twin)):
        wider = quantized_anew(probed, case, session).runnable
        same = SameModel(subject, float_program, wider, telling_samples(probed))
        if not (on_probes := same.verdict([lambda: twin, per_tensor])).matches:
            return replace(on_probes, max_steps=verdict.max_steps)
    return verdict


def _with_simulator(
    findings: Findings,
    as_model: ProgramAsModel,
    host: HostProgram,
    model: ModelUnderTest,
    case: Case,
    session: Session,
) -> Findings:
    """The simulator is too slow for the data. It confirms the host's run on the example."""
    assert isinstance(case.target, HasSimulator)
    assert model.program is not None
    assert findings.program_run is not None
    inputs = as_model.inputs_for(model.example.leaves)
    simulator = case.target.find_simulator(session.options)
    simulated = simulator(Serialized(model.program.pte, findings, model.program.ptds), inputs)
    host.reset()
    on_host = host.run("forward", inputs)
    if difference := first_difference(simulated, on_host, has_cpu_ops=bool(findings.cpu_ops)):
        raise ToolError(
            f"The simulator and the host's run of {model.program.name} disagree: {difference}. "
            "So the host's figures do not speak for it. Please report this to pytest-delegation.",
            inconclusive=True,
        )
    return replace(findings, program_run=replace(findings.program_run, simulator_agrees=True))
