"""The story of a case that comes with its finished program, which is held against the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from .accuracy.closed_loop import FileCall
from .accuracy.measure import with_accuracy_of_program
from .accuracy.metric import with_metric
from .accuracy.same_model import SameModel, Subject
from .backends.on_host import HostProgram, rounding_limits
from .backends.target import HasSimulator
from .case import Case
from .errors import StageFailure, ToolError
from .findings import AgainstModel, Findings, TransientError
from .graphs.run import Program
from .model import ModelUnderTest
from .numerics.expected import Leaves, fixed_shapes_assumed
from .numerics.program_run import first_difference
from .pipeline.as_model import NotTheSame, ProgramAsModel
from .pipeline.finished import findings_of
from .pipeline.sharing import shared_buffers, unshared_buffers
from .pipeline.state import with_fed_back
from .pipeline.twin import (
    after_calls,
    calls_before,
    other_twin,
    quantized_anew,
    telling_samples,
    with_probes,
    with_varied_data,
)
from .programs import Quantized
from .runtime.calls import Serialized
from .session import Session
from .stage_errors import errors_blamed_on

_NOT_RUN = (
    "{} cannot be held against the model, because it does not run on the host: {}. "
    "Check it with assert_fully_delegated, and the model without program."
)


def findings_of_program(model: ModelUnderTest, case: Case, session: Session) -> Findings:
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
        if run.matches is None or run.skipped_kernels:
            reason = run.problem or f"it has the kernel {run.skipped_kernels[0]}"
            message = _NOT_RUN.format(program.name, reason)
            error = TransientError(stage="numerics", message=message, inconclusive=True)
            return replace(findings, error=error)
        return _against_the_model(findings, model, case, session)
    except StageFailure as failure:
        return replace(findings, error=failure.error)


def _against_the_model(
    findings: Findings, model: ModelUnderTest, case: Case, session: Session
) -> Findings:
    program, methods = model.program, model.by_method
    assert program is not None
    for_twin = model.with_methods({name: with_varied_data(each) for name, each in methods.items()})
    quantized = quantized_anew(for_twin, case, session)
    twins = {name: each.runnable for name, each in quantized.items()}
    with errors_blamed_on("numerics", session.root), fixed_shapes_assumed(*twins.values()):
        host, as_model = HostProgram(program, session.child), {}
        for name, each in methods.items():
            outputs = twins[name].values_of(each.example.leaves, twins[name].outputs)
            try:
                as_model[name] = ProgramAsModel(program, host, name, each.example.leaves, outputs)
            except NotTheSame as difference:
                verdict = AgainstModel(
                    program=program.name, matches=False, problem=str(difference), method=each.method
                )
                return replace(findings, against_model=verdict)

        def call(method: str, leaves: Sequence[Any]) -> list[Any]:
            return as_model[method].next_call(leaves)

        names = model.buffer_names
        shared = shared_buffers({name: each.as_exported for name, each in quantized.items()}, names)
        if unshared := unshared_buffers(program.file.program, shared, names):
            return replace(findings, unshared_buffers=unshared)
        findings = with_fed_back(findings, model, twins)
        per_tensor = cache(partial(other_twin, for_twin, case, session))
        for name, each in methods.items():
            calls = calls_before(name, for_twin) if shared else []
            first_call = partial(_first_call, host, call, calls, name)
            subject = Subject(
                program.name, first_call, as_model[name].takes, as_model[name].returns
            )
            twin = _Twin(name, calls, for_twin, quantized, per_tensor)
            verdict = replace(_is_it_this_model(subject, twin, case, session), method=each.method)
            findings = findings.with_method(name, against_model=verdict)
            if findings.against_model is None or findings.against_model.matches:
                findings = replace(findings, against_model=verdict)
        if case.options.numerics == "fvp":
            findings = _with_simulator(findings, as_model["forward"], host, model, case, session)
        quantized = {
            name: each if each.reference else replace(each, float_program=each.runnable)
            for name, each in quantized.items()
        }
        host.reset()
        findings = with_accuracy_of_program(findings, quantized, model, call, host.reset)
    if model.metric is None:
        return findings
    host.reset()
    return with_metric(findings, quantized, model, session.root, call)


def _first_call(
    host: HostProgram, call: FileCall, before: Sequence[tuple[str, Leaves]], *own: Any
) -> list[Any]:
    host.reset()
    for each in before:
        call(*each)
    return call(*own)


@dataclass(frozen=True)
class _Twin:
    """One method of the model quantized anew, which is called after `calls` of the others."""

    method: str
    calls: Sequence[tuple[str, Leaves]]
    model: ModelUnderTest
    quantized: Mapping[str, Quantized]
    # The same with one scale for each weight tensor, if the program may have been made so.
    per_tensor: Callable[[], Mapping[str, Quantized] | None]

    def program_in(self, quantized: Mapping[str, Quantized]) -> Program:
        programs = {name: each.runnable for name, each in quantized.items()}
        return after_calls(self.calls, self.method, programs, self.model)

    def in_float(self) -> Program | None:
        programs = {name: each.as_exported for name, each in self.quantized.items()}
        has_float = self.quantized[self.method].float_program is not None
        return after_calls(self.calls, self.method, programs, self.model) if has_float else None

    def other(self) -> Program | None:
        quantized = self.per_tensor()
        return self.program_in(quantized) if quantized else None


def _is_it_this_model(subject: Subject, twin: _Twin, case: Case, session: Session) -> AgainstModel:
    float_program, rounded = twin.in_float(), twin.program_in(twin.quantized)
    own = twin.model.by_method[twin.method]
    verdict = SameModel(subject, float_program, rounded, telling_samples(own)).verdict([twin.other])
    if verdict.matches and (probed := with_probes(own, rounded)):
        model = twin.model.with_methods({**twin.model.by_method, twin.method: probed})
        wider = twin.program_in(quantized_anew(model, case, session))
        same = SameModel(subject, float_program, wider, telling_samples(probed))
        if not (on_probes := same.verdict([lambda: rounded, twin.other])).matches:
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
    (limits,) = rounding_limits(model.program, session.child, [("forward", inputs)])
    if difference := first_difference(simulated, on_host, lambda: limits):
        raise ToolError(
            f"The simulator and the host's run of {model.program.name} disagree: {difference}. "
            "So the host's figures do not speak for it. Please report this to pytest-delegation.",
            inconclusive=True,
        )
    return replace(findings, program_run=replace(findings.program_run, simulator_agrees=True))
