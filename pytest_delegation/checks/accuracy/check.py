"""Measure the accuracy of a build: of its quantized graphs, or of its finished program."""

import math
from collections.abc import Mapping
from dataclasses import replace

from ...build.graphs import graphs_of
from ...build.producers import Build, FileBuild, SourceBuild
from ...build.reference import fixed_shapes_assumed
from ...build.requantize import fitted
from ...core import progress
from ...core.errors import StageFailure
from ...core.findings import Accuracy, Findings
from ...core.options import POOR_SQNR
from ...core.warning_codes import WarningCode
from ...execute.float_io import FloatIO
from ...execute.graphs.quantization import rounded_layers
from ...execute.runner import NotRunnable, Runner
from ...model.model import Method, Model
from .limits import poor_accuracy_warnings, shortfalls
from .measure import as_of_converted, judged_methods, with_causes

# Blame runs the model once for each layer, which costs next to nothing up to here.
_FEW_LAYERS = 16
_UNSUITED = "The example lies far outside the range of {}'s input, or fills only a sliver of it."
_JUDGED_IN_RANGE = (
    "So it was taken for a placeholder, and accuracy was judged on a copy of it that was moved "
    "into that range. Give the check real data as evaluation."
)
_GIVE_REAL_DATA = (
    "If the example is a placeholder, give the check real data as evaluation. "
    "Otherwise calibrate the export with data like it."
)


def check_accuracy(build: Build, findings: Findings) -> Findings:
    """Add the accuracy and the warnings about calibration, if they are wanted and not yet there."""
    is_there = findings.accuracy and not wants_more_blame(build, findings)
    # With an unshared buffer, the program computes something else, whatever its quantization.
    if is_there or findings.unshared_buffers:
        return findings
    if not (findings.accuracy or build.has_finished("quantized")):
        return findings
    try:
        with (
            progress.stage("judging accuracy"),
            build.blamed_on("numerics"),
            fixed_shapes_assumed(*graphs_of(build.quantized).values()),
        ):
            if isinstance(build, SourceBuild):
                return _of_the_graphs(build, findings)
            assert isinstance(build, FileBuild)
            was_compared = findings.against_model and not findings.against_model.problem
            return _on_a_suited_example(build, findings) if was_compared else findings
    except StageFailure as failure:
        return findings.with_error(failure.error)


def wants_more_blame(build: Build, findings: Findings) -> bool:
    """Whether findings from the cache lack the layers that this case's reader needs."""
    return findings.lacks_blame and any(_is_read(build, each) for each in findings.accuracies)


def _is_read(build: Build, accuracy: Accuracy) -> bool:
    """Whether anyone will see which layers lose the most."""
    case, limits = build.case, build.case.options.accuracy_limits
    if case.reader == "search":
        return False
    options = case.options
    is_recorded = options.json or options.html or options.baseline
    # The metric comes later, and may miss its limit.
    if case.reader == "program" or is_recorded or (build.given and build.given.metric):
        return True
    return bool(shortfalls(accuracy, limits) or poor_accuracy_warnings(accuracy, limits))


def _of_the_graphs(build: SourceBuild, findings: Findings) -> Findings:
    model, quantized = build.model, build.quantized
    judged = [name for name, each in quantized.items() if each.reference]
    if not judged or not build.case.measures_accuracy(model):
        return findings
    # A model whose graphs cannot run has its error from here, and no accuracy.
    _ = build.expected
    subjects = judged_methods(quantized, model, findings.state, _for_closed_loop(build, findings))
    found, lacks_blame = {}, False
    for name in judged:
        subject, method = subjects[name], model.methods[name]
        found[name], warnings, blamed = with_causes(subject, method, build.root)
        is_cheap = len(rounded_layers(subject.quantized.graph)) <= _FEW_LAYERS
        if is_cheap or _is_read(build, found[name]):
            found[name] = blamed()
        else:
            lacks_blame = True
        findings = findings.with_warnings(*warnings, method=method.label)
    return replace(_with_accuracies(findings, found), lacks_blame=lacks_blame)


def _for_closed_loop(build: SourceBuild, findings: Findings) -> Runner | None:
    """The `.pte` itself, if it has state that is fed back, and has been seen to run."""
    is_broken = findings.device_faults or findings.wrong_run or findings.lost_initial_values
    has_run = findings.measurements and (findings.program_run is None or findings.ran_in_full)
    if not findings.state or not has_run or is_broken or not build.has_finished("results"):
        return None
    try:
        return FloatIO(build.host, build.boundaries)
    except NotRunnable:
        return None


def _of_the_program(build: FileBuild, findings: Findings, model: Model) -> Findings:
    """A finished program shows no layers."""
    found = {}
    for name, subject in judged_methods(
        build.quantized, model, findings.state, build.as_model
    ).items():
        found[name], _ = subject.measured(model.methods[name].label)
        if subject.quantized.unrounded:
            found[name] = as_of_converted(found[name], subject.quantized.graph, model.methods[name])
    return _with_accuracies(findings, found)


def _on_a_suited_example(build: FileBuild, findings: Findings) -> Findings:
    """A program was calibrated without the check's example, so that need not be like real data."""

    def suited(method: Method) -> Method:
        if method.has_data:
            return method
        return replace(method, example=fitted(method.example, build.takes[method.name]))

    model, moved = build.model, build.model.with_each_method(suited)
    as_given = _of_the_program(build, findings, model)
    accuracy = as_given.accuracy
    assert accuracy is not None
    worst = accuracy.method or "forward"
    if moved.methods[worst].example is model.methods[worst].example:
        return as_given
    unsuited = _UNSUITED.format(build.program.name)
    # Whoever sets a limit means the figures to be those of the example as it is.
    if build.case.accuracy_limits:
        problem = f"{unsuited} {_GIVE_REAL_DATA}"
        return replace(as_given, accuracy=replace(accuracy, calibration_problem=problem))
    if accuracy.sqnr_db is None or accuracy.sqnr_db >= POOR_SQNR:
        return as_given
    warning = WarningCode.EXAMPLE_OUT_OF_RANGE.saying(f"{unsuited} {_JUDGED_IN_RANGE}")
    return _of_the_program(build, findings, moved).with_warnings(warning, method=accuracy.method)


def _with_accuracies(findings: Findings, by_method: Mapping[str, Accuracy]) -> Findings:
    for name, accuracy in by_method.items():
        findings = findings.with_method(name, accuracy=accuracy)

    def least_sqnr(accuracy: Accuracy) -> float:
        return worst.sqnr_db if (worst := accuracy.judged_output) else math.inf

    return replace(findings, accuracy=min(by_method.values(), key=least_sqnr))
