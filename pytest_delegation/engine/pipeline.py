"""The order of the stages, and the two points at which the cache can cut them short."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.export import ExportedProgram

from ..backends.protocol import Serialized, Simulator
from ..graphs.exported import is_quantized, updated_buffers
from ..graphs.mode_blocks import blamed_on_its_block, mode_blocks
from ..numerics.boundary import Boundary, with_scales
from ..numerics.calls import Call, MakeCalls
from ..numerics.compare import compare
from ..numerics.fixed_shapes import fixed_shapes_assumed
from ..numerics.programs import Program
from ..numerics.reference import Reference, build_reference
from ..records.errors import StageFailure
from . import shortcuts
from .accuracy import measure_accuracy, measures_accuracy, require_float_model
from .case import Case
from .evaluation import Evaluation
from .export import export_model
from .lower import lower_program, read_lowered, read_serialized, serialize
from .metric import with_metric
from .model import ModelUnderTest
from .quantize import Quantized, quantize_model
from .resources import Resources
from .reuse import Reuse
from .snapshots import expected_layer, snapshot
from .stack import with_room_on_the_stack
from .stage_errors import errors_blamed_on


def evaluate(
    model: ModelUnderTest, case: Case, resources: Resources, *, keep_files: bool = False
) -> Evaluation:
    """Take the model through all stages. A failed stage is returned as a finding.

    With `keep_files` every stage runs, because the cache holds no files.
    """
    simulator = case.target.find_simulator(resources.settings) if case.numerics == "fvp" else None
    stages = _Stages(model.in_layout(case.layout), case, resources, simulator, keep_files)
    with shortcuts.fewer_collections(), shortcuts.guards_not_optimized():
        evaluation = with_room_on_the_stack(stages.from_export)
    return evaluation.with_files({"fvp.log": simulator.log.encode()} if simulator else {})


@dataclass(frozen=True)
class _Stages:
    """Each `from_` method runs the stage that it names, and all that follow."""

    model: ModelUnderTest
    case: Case
    resources: Resources
    simulator: Simulator | None
    keep_files: bool

    def from_export(self) -> Evaluation:
        try:
            exported, warnings = export_model(self.model, self.resources.root)
        except StageFailure as failure:
            return Evaluation().ended_by(failure)
        require_float_model(self.model, self.case, exported)
        files = self._snapshot("exported", exported)
        reuse = Reuse(self.model, self.case, exported, self.resources, enabled=not self.keep_files)
        rest = partial(self._from_quantize, exported, reuse)
        is_quantized_here = self.model.recipe.quantize and not is_quantized(exported)
        blocks = mode_blocks(exported, self.resources.root) if is_quantized_here else {}
        evaluation = reuse.find_or_run(reuse.key_after_export(exported), rest)
        cpu_ops = tuple(blamed_on_its_block(op, blocks) for op in evaluation.findings.cpu_ops)
        return evaluation.with_findings(cpu_ops=cpu_ops).with_files(files).with_warnings(warnings)

    def _from_quantize(self, exported: ExportedProgram, reuse: Reuse) -> Evaluation:
        model, target, root = self.model, self.case.target, self.resources.root
        quantized = None
        try:
            with errors_blamed_on("lower", root):
                spec = target.compile_spec()
            if model.recipe.quantize and not is_quantized(exported):
                quantized = quantize_model(exported, model, target, spec, self.resources)
        except StageFailure as failure:
            return Evaluation().ended_by(failure)
        program = quantized.exported if quantized else exported
        files = self._snapshot("quantized", program) if quantized else {}
        runnable = quantized.program if quantized else Program(exported)
        lower = partial(self._from_lower, program, runnable, spec, updated_buffers(exported))
        try:
            reference = self._reference(quantized.float_program if quantized else None, runnable)
        except StageFailure as failure:
            return _lowered_despite(failure, lower(None)).with_files(files)
        rest = partial(self._from_accuracy, quantized, partial(lower, reference))
        key = reuse.key_after_quantize(program, spec, reference)
        evaluation = reuse.find_or_run(key, rest).with_files(files)
        if quantized and model.metric is not None and (accuracy := evaluation.findings.accuracy):
            scored = with_metric(accuracy, model, quantized, root)
            return evaluation.with_findings(accuracy=scored)
        return evaluation

    def _from_accuracy(
        self, quantized: Quantized | None, lower: Callable[[], Evaluation]
    ) -> Evaluation:
        if quantized is None or not measures_accuracy(self.model, self.case):
            return lower()
        try:
            with self._comparing(quantized.program):
                accuracy, warnings = measure_accuracy(self.model, quantized, self.resources.root)
        except StageFailure as failure:
            return _lowered_despite(failure, lower())
        return lower().with_findings(accuracy=accuracy).with_warnings(warnings)

    def _from_lower(
        self,
        program: ExportedProgram,
        runnable: Program,
        spec: Any,
        updates: set[str],
        reference: Reference | None,
    ) -> Evaluation:
        recipe, target, root = self.model.recipe, self.case.target, self.resources.root
        so_far = Evaluation()
        try:
            with errors_blamed_on("lower", root):
                lowered = lower_program(program, recipe, target, spec, self.resources.child)
                so_far = so_far.with_files(lowered.files)
                if lowered.edge:
                    files = self._snapshot("lowered", lowered.edge.exported_program())
                    findings = read_lowered(lowered, updates, recipe, target, root)
                    so_far = Evaluation(findings, {**lowered.files, **files})
                if lowered.error:
                    raise lowered.error
            with errors_blamed_on("serialize", root):
                manager = serialize(lowered.edge)
                findings = read_serialized(so_far.findings, manager, target)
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
        files |= self._snapshot("serialized", manager.exported_program())
        so_far = Evaluation(findings, so_far.files).with_files(files)
        if reference is None or not so_far.findings.delegates:
            return so_far
        run = self._simulate if self.simulator else lowered.run_on_host
        assert run is not None
        return self._compared(so_far, reference, runnable, boundary, partial(run, serialized))

    def _simulate(self, program: Serialized, calls: list[list[Any]]) -> list[Call]:
        assert self.simulator is not None
        return [Call(self.simulator(program, inputs)) for inputs in calls]

    def _compared(
        self,
        so_far: Evaluation,
        reference: Reference,
        program: Program,
        boundary: Boundary,
        run: MakeCalls,
    ) -> Evaluation:
        try:
            with self._comparing(program):
                compared = compare(
                    reference,
                    program,
                    run,
                    runner="fvp" if self.simulator else self.case.target.host_runner,
                    tolerance=self.case.tolerance,
                    boundary=boundary,
                    root=self.resources.root,
                )
        except StageFailure as failure:
            return so_far.ended_by(failure)
        so_far = so_far.with_findings(numerics=compared.numerics).with_warnings(compared.warnings)
        return so_far.with_files(expected_layer(compared.expected_layer))

    def _reference(self, float_program: Program | None, program: Program) -> Reference | None:
        if self.case.numerics == "off":
            return None
        with self._comparing(program):
            samples = self.model.compared_samples()
            return build_reference(float_program, program, samples, slow=bool(self.simulator))

    @contextmanager
    def _comparing(self, program: Program) -> Iterator[None]:
        with errors_blamed_on("numerics", self.resources.root), fixed_shapes_assumed(program):
            yield

    def _snapshot(self, stage: str, program: ExportedProgram) -> dict[str, bytes]:
        return snapshot(stage, program) if self.keep_files else {}


def _lowered_despite(failure: StageFailure, lowered: Evaluation) -> Evaluation:
    """If lowering fails too, its error is the more useful one."""
    return lowered if lowered.findings.error else lowered.ended_by(failure)
