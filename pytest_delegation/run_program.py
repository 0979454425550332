"""The story of a case that comes with its finished program, which is held against the model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from .accuracy.closed_loop import FileCall
from .accuracy.measure import with_accuracy_of_program
from .accuracy.metric import with_metric
from .accuracy.same_model import Conversions, SameModel, Subject
from .backends.on_host import HostProgram, rounding_limits
from .backends.target import HasSimulator
from .cache.fingerprint import digest
from .case import Case
from .errors import StageFailure, ToolError
from .findings import AgainstModel, Findings, TransientError
from .model import ModelUnderTest, in_eval_mode
from .numerics.expected import fixed_shapes_assumed
from .numerics.program_run import first_difference
from .options import POOR_SQNR
from .pipeline.as_model import NotTheSame, ProgramAsModel, inputs_taken
from .pipeline.compared_calls import ComparedCalls, fitted, has_data, with_twins_data
from .pipeline.files import NO_FILES
from .pipeline.finished import findings_of
from .pipeline.own_function import MustWrite, call_own_function
from .pipeline.sharing import shared_buffers, unshared_buffers
from .pipeline.state import with_fed_back
from .pipeline.twin import other_twin, quantized_anew
from .pipeline.up_to_date import exact_evidence, with_evidence
from .runtime.calls import Serialized
from .session import Session
from .stage_errors import errors_blamed_on
from .wording import in_method

_MOST_REMEMBERED_BYTES = 64 * 2**20
_UNSUITED = "The example lies far outside the range of {}'s input, or fills only a sliver of it."
_JUDGED_IN_RANGE = (
    "So it was taken for a placeholder, and accuracy was judged on a copy of it that was moved "
    "into that range. Give the check real data as evaluation."
)
_GIVE_REAL_DATA = (
    "If the example is a placeholder, give the check real data as evaluation. "
    "Otherwise calibrate the export with data like it."
)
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
    program = model.program
    assert program is not None
    if model.recipe.lower:
        model = _with_own_twin(model, case, session)
    methods = model.by_method
    takes = {name: inputs_taken(program, name, m.example.leaves) for name, m in methods.items()}
    for_twin = with_twins_data(model, takes)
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
            return as_model[method](leaves)

        names = model.buffer_names
        exported = {name: each.as_exported for name, each in quantized.items()}
        if unshared := unshared_buffers(
            program.file.program, shared_buffers(exported, names), names
        ):
            return replace(findings, unshared_buffers=unshared)
        findings = with_fed_back(findings, model, twins)
        has_buffers = any(each.state for each in exported.values())
        file = call if has_buffers else _remembering(call)
        returns = {name: each.returns for name, each in as_model.items()}
        verdicts = SameModel(
            Subject(program.name, file, host.reset, takes, returns),
            exported if any(each.float_program for each in quantized.values()) else None,
            twins,
            partial(other_twin, for_twin, case, session),
            names,
            ComparedCalls(model, for_twin, quantized, takes, has_buffers=has_buffers),
        ).verdicts()
        evidence = exact_evidence(program, model, quantized, session.child, session.root)
        for name, each in methods.items():
            verdict = replace(with_evidence(verdicts[name], evidence), method=each.method)
            findings = findings.with_method(name, against_model=verdict)
            if findings.against_model is None or findings.against_model.matches:
                findings = replace(findings, against_model=verdict)
        if case.options.numerics == "fvp":
            findings = _with_simulator(findings, as_model["forward"], host, model, case, session)
        quantized = {
            name: each if each.reference else replace(each, float_program=each.runnable)
            for name, each in quantized.items()
        }

        def with_accuracy(model: ModelUnderTest) -> Findings:
            host.reset()
            return with_accuracy_of_program(findings, quantized, model, file, host.reset)

        findings = _on_a_suited_example(with_accuracy, model, takes, case)
    if model.metric is None:
        return findings
    host.reset()
    return with_metric(findings, quantized, model, session.root, call)


def _with_own_twin(model: ModelUnderTest, case: Case, session: Session) -> ModelUnderTest:
    """The user's function makes the twin, and must not write it over the file that is checked."""
    try:
        return call_own_function(model, case, session, NO_FILES)
    except MustWrite:
        recipe = replace(model.recipe, lower=None)
        return model.with_each(lambda m: replace(m, recipe=recipe, module=in_eval_mode(m.module)))


def _remembering(call: FileCall) -> FileCall:
    """For a model without state. The comparison and the accuracy make the same calls."""
    known: dict[str, list[Any]] = {}
    room = _MOST_REMEMBERED_BYTES

    def remembered(method: str, leaves: Sequence[Any]) -> list[Any]:
        nonlocal room
        if (key := digest(method, tuple(leaves))) in known:
            return known[key]
        outputs = call(method, leaves)
        room -= sum(each.nbytes for each in outputs if isinstance(each, Tensor))
        if room > 0:
            known[key] = outputs
        return outputs

    return remembered


def _on_a_suited_example(
    with_accuracy: Callable[[ModelUnderTest], Findings],
    model: ModelUnderTest,
    takes: Conversions,
    case: Case,
) -> Findings:
    """A program was calibrated without the check's example, so that need not be like real data."""
    findings, methods = with_accuracy(model), model.by_method
    examples = {
        n: fitted(each.example, takes[n]) for n, each in methods.items() if not has_data(each)
    }
    moved = {
        n: replace(methods[n], example=x)
        for n, x in examples.items()
        if x is not methods[n].example
    }
    accuracy = findings.accuracy
    if accuracy is None or (accuracy.method or "forward") not in moved:
        return findings
    assert model.program is not None
    unsuited = _UNSUITED.format(model.program.name)
    # Whoever sets a limit means the figures to be those of the example as it is.
    if case.accuracy_limits:
        problem = f"{unsuited} {_GIVE_REAL_DATA}"
        return replace(findings, accuracy=replace(accuracy, calibration_problem=problem))
    if accuracy.sqnr_db is None or accuracy.sqnr_db >= POOR_SQNR:
        return findings
    warnings = in_method(accuracy.method, [f"{unsuited} {_JUDGED_IN_RANGE}"])
    return with_accuracy(model.with_methods({**methods, **moved})).with_warnings(*warnings)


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
