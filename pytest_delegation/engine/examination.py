"""The stages after quantizing: accuracy, lowering, serializing and comparing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.export import ExportedProgram

from ..backends.protocol import Lowered, Serialized, Simulator
from ..graphs.exported import updated_buffers
from ..numerics.boundary import Boundary, with_scales
from ..numerics.calls import Call
from ..numerics.compare import compare
from ..numerics.fixed_shapes import fixed_shapes_assumed
from ..numerics.programs import Program
from ..numerics.reference import Reference, build_reference
from ..records.errors import StageFailure
from ..records.faults import uses_the_device
from .accuracy import measure_accuracy, measures_accuracy
from .case import Case
from .dynamic import extreme_samples
from .evaluation import Evaluation
from .lower import read_lowered, read_serialized, serialize
from .metric import with_metric
from .model import ModelUnderTest
from .quantize import Quantized
from .resources import Resources
from .snapshots import expected_layer, snapshot
from .stage_errors import errors_blamed_on

# Given what is to be measured: findings from the cache, or else from the call.
FindOrRun = Callable[[object, Callable[[], Evaluation]], Evaluation]

_NOT_COMPARED = (
    "No numbers were compared: {}. So a pass says nothing about what the lowered program "
    'computes. Set numerics="off" to accept that.'
)


@dataclass(frozen=True)
class Examination:
    """Each `_from_` method runs the stage that it names, and all that follow."""

    model: ModelUnderTest
    case: Case
    resources: Resources
    simulator: Simulator | None
    keep_files: bool

    def run(
        self,
        exported: ExportedProgram,
        quantized: Quantized | None,
        lower: Callable[[], Lowered],
        find_or_run: FindOrRun = lambda measured, run: run(),
    ) -> Evaluation:
        runnable = quantized.program if quantized else Program(exported)
        from_lower = partial(self._from_lower, lower, runnable, updated_buffers(exported))
        try:
            reference = self._reference(quantized.float_program if quantized else None, runnable)
        except StageFailure as failure:
            return _lowered_despite(failure, from_lower(None))
        rest: Callable[[], Evaluation] = partial(from_lower, reference)
        if quantized is None or not measures_accuracy(self.model, self.case):
            return find_or_run(reference, rest)
        if reference is None:
            # Without a limit, no accuracy was measured. Setting one must not lower again.
            rest = partial(find_or_run, None, rest)
        evaluation = find_or_run(
            (reference, "accuracy"), partial(self._from_accuracy, quantized, rest)
        )
        accuracy = evaluation.findings.accuracy
        if self.model.metric is not None and accuracy:
            scored = with_metric(accuracy, self.model, quantized, self.resources.root)
            return evaluation.with_findings(accuracy=scored)
        return evaluation

    def _from_accuracy(self, quantized: Quantized, lower: Callable[[], Evaluation]) -> Evaluation:
        try:
            with self._comparing(quantized.program):
                accuracy, warnings = measure_accuracy(self.model, quantized, self.resources.root)
        except StageFailure as failure:
            return _lowered_despite(failure, lower())
        return lower().with_findings(accuracy=accuracy).with_warnings(warnings)

    def _from_lower(
        self,
        lower: Callable[[], Lowered],
        runnable: Program,
        updates: set[str],
        reference: Reference | None,
    ) -> Evaluation:
        recipe, target, root = self.model.recipe, self.case.target, self.resources.root
        so_far = Evaluation()
        try:
            with errors_blamed_on("lower", root):
                lowered = lower()
                so_far = so_far.with_files(lowered.files)
                if lowered.edge:
                    files = self.snapshot("lowered", lowered.edge.exported_program())
                    findings = read_lowered(lowered, updates, recipe, target, root)
                    so_far = Evaluation(findings, {**lowered.files, **files})
                if lowered.error:
                    raise lowered.error
            with errors_blamed_on("serialize", root):
                manager = lowered.manager or serialize(lowered.edge)
                findings = read_serialized(so_far.findings, manager, recipe, target, self.resources)
        except StageFailure as failure:
            return so_far.ended_by(failure)
        boundary = Boundary.of(runnable, findings.program_inputs, findings.program_outputs)
        findings = replace(
            findings,
            program_inputs=with_scales(findings.program_inputs, boundary.takes),
            program_outputs=with_scales(findings.program_outputs, boundary.returns),
        )
        serialized = Serialized(manager.buffer, findings.program_inputs, findings.program_outputs)
        files = {"model.pte": serialized.pte}
        files |= self.snapshot("serialized", manager.exported_program())
        so_far = Evaluation(findings, so_far.files).with_files(files)
        if reference is None or not uses_the_device(so_far.findings):
            return so_far
        return self._compared(so_far, reference, runnable, boundary, lowered, serialized)

    def _simulate(self, program: Serialized, calls: list[list[Any]]) -> list[Call]:
        assert self.simulator is not None
        return [Call(self.simulator(program, inputs)) for inputs in calls]

    def _compared(
        self,
        so_far: Evaluation,
        reference: Reference,
        program: Program,
        boundary: Boundary,
        lowered: Lowered,
        serialized: Serialized,
    ) -> Evaluation:
        run = self._simulate if self.simulator else lowered.run_on_host
        assert run is not None
        try:
            with self._comparing(program):
                if reason := lowered.why_not_run():
                    return so_far.with_warnings([_NOT_COMPARED.format(reason)])
                compared = compare(
                    reference,
                    program,
                    partial(run, serialized),
                    runner="fvp" if self.simulator else self.case.target.host_runner,
                    boundary=boundary,
                    root=self.resources.root,
                )
        except StageFailure as failure:
            return so_far.ended_by(failure)
        so_far = replace(so_far, measurement=compared.measurement).with_warnings(reference.warnings)
        return so_far.with_files(expected_layer(compared.expected_layer(self.case.tolerance)))

    def _reference(self, float_program: Program | None, program: Program) -> Reference | None:
        if self.case.numerics == "off":
            return None
        with self._comparing(program):
            model = self.model
            resized = extreme_samples(model, program)
            return build_reference(
                float_program, program, model.compared_samples(), resized, slow=bool(self.simulator)
            )

    @contextmanager
    def _comparing(self, program: Program) -> Iterator[None]:
        with errors_blamed_on("numerics", self.resources.root), fixed_shapes_assumed(program):
            yield

    def snapshot(self, stage: str, program: ExportedProgram) -> dict[str, bytes]:
        return snapshot(stage, program) if self.keep_files else {}


def _lowered_despite(failure: StageFailure, lowered: Evaluation) -> Evaluation:
    """If lowering fails too, its error is the more useful one."""
    return lowered if lowered.findings.error else lowered.ended_by(failure)
