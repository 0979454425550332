"""The order of the stages, and the points at which the cache can cut them short."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch.export import ExportedProgram

from ..graphs.exported import is_quantized
from ..graphs.mode_blocks import blamed_on_its_block, mode_blocks
from ..numerics.programs import Program
from ..records.errors import StageFailure
from ..records.result import Findings
from . import shortcuts
from .accuracy import require_float_model
from .case import Case
from .dynamic import unbounded_dims
from .eager import run_eagerly
from .evaluation import Evaluation
from .examination import Examination
from .export import export_model
from .lower import lower_program
from .model import ModelUnderTest
from .quantize import Quantized, quantize_model
from .resources import Resources
from .reuse import GraphKeys, Reuse
from .stack import with_room_on_the_stack
from .stage_errors import errors_blamed_on

_MADE_STATIC = (
    "The exported program has dynamic shapes, and {} needs static ones. It was checked at the "
    "size of its inputs: export it without dynamic_shapes to ship that."
)


def evaluate(
    model: ModelUnderTest, case: Case, resources: Resources, *, keep_files: bool = False
) -> Evaluation:
    """Take the model through all stages. A failed stage is returned as a finding.

    With `keep_files` every stage runs, because the cache holds no files.
    """
    simulator = case.target.find_simulator(resources.settings) if case.numerics == "fvp" else None
    is_made_static = bool(model.dynamic_dims) and not case.target.takes_dynamic_shapes
    model = model.on(case.target).in_layout(case.layout)
    exam = Examination(model, case, resources, simulator, keep_files)
    stages = _by_own_function if model.recipe.lower else _by_recipe
    with shortcuts.fewer_collections(), shortcuts.guards_not_optimized():
        evaluation = with_room_on_the_stack(partial(stages, exam)).held_to(case.tolerance)
    evaluation = evaluation.with_warnings([_MADE_STATIC.format(case.target.id)] * is_made_static)
    return evaluation.with_files({"fvp.log": simulator.log.encode()} if simulator else {})


def _from_export(
    exam: Examination, rest: Callable[[Examination, ExportedProgram], Evaluation]
) -> Evaluation:
    model, root = exam.model, exam.resources.root
    try:
        exported, warnings = export_model(model, root)
    except StageFailure as failure:
        return Evaluation().ended_by(failure)
    require_float_model(model, exam.case, exported)
    files = exam.snapshot("exported", exported)
    blocks = mode_blocks(exported, root) if _is_to_be_quantized(model, exported) else {}
    warnings += unbounded_dims(exported)
    evaluation = rest(exam, exported)
    quantized = _ends_up_quantized(model, exported)
    cpu_ops = evaluation.findings.cpu_ops
    cpu_ops = exam.case.target.in_plain_words(cpu_ops, exported, root, quantized=quantized)
    cpu_ops = tuple(blamed_on_its_block(op, blocks) for op in cpu_ops)
    evaluation = replace(evaluation, files={**files, **evaluation.files})
    return evaluation.with_findings(cpu_ops=cpu_ops).with_warnings(warnings)


def _is_to_be_quantized(model: ModelUnderTest, exported: ExportedProgram) -> bool:
    return model.recipe.quantize and not is_quantized(exported)


def _ends_up_quantized(model: ModelUnderTest, exported: ExportedProgram) -> bool:
    return model.recipe.quantize or is_quantized(exported)


def _by_recipe(exam: Examination) -> Evaluation:
    reuse = Reuse(exam.model, exam.case, exam.resources, enabled=not exam.keep_files)
    from_export = partial(_from_export, exam, partial(_from_graph, reuse))

    def is_kept(findings: Findings) -> bool:
        # Such an error may quote a line that the key does not cover, such as a quantizer's.
        failed_early = findings.error and findings.error.stage in ("eager", "export", "quantize")
        return not failed_early and reuse.can_skip_quantizer()

    return reuse.find_or_run(reuse.key_before_export(), from_export, keep_if=is_kept)


def _from_graph(reuse: Reuse, exam: Examination, exported: ExportedProgram) -> Evaluation:
    keys = GraphKeys(reuse, exported)
    from_quantize = partial(_from_quantize, exam, exported, reuse, keys)

    def as_if_dense() -> Evaluation:
        return reuse.find_or_run(keys.without_gaps(), from_quantize, keys.sites, _is_all_delegated)

    return reuse.find_or_run(
        keys.after_export(), as_if_dense, keys.sites, lambda _: reuse.can_skip_quantizer()
    )


def _is_all_delegated(findings: Findings) -> bool:
    """Then the first layers were quantized, so nothing but a quantize op reads the inputs."""
    return not findings.cpu_ops and findings.error is None


def _from_quantize(
    exam: Examination, exported: ExportedProgram, reuse: Reuse, keys: GraphKeys
) -> Evaluation:
    model, target, resources = exam.model, exam.case.target, exam.resources
    program, quantized = exported, None
    try:
        with errors_blamed_on("lower", resources.root):
            spec = target.compile_spec(quantized=_ends_up_quantized(model, exported))
        if _is_to_be_quantized(model, exported):
            program, quantized = quantize_model(exported, model, target, spec, resources)
    except StageFailure as failure:
        return Evaluation().ended_by(failure)
    files = exam.snapshot("quantized", program) if quantized else {}

    def find_or_run(measured: object, run: Callable[[], Evaluation]) -> Evaluation:
        return reuse.find_or_run(keys.after_quantize(program, spec, measured), run, keys.sites)

    lower = partial(lower_program, program, model.recipe, target, spec, resources.child)
    return exam.run(exported, quantized, lower, find_or_run).with_files(files)


def _by_own_function(exam: Examination) -> Evaluation:
    """The function goes first, since it decides how the model is exported. Nothing is cached."""
    # They import ExecuTorch, which a run that finds everything in the cache never needs.
    from .own_function.adopt import adopted, require_same_outputs
    from .own_function.call import FunctionCall

    model, root = exam.model, exam.resources.root
    call = FunctionCall(model, exam.case.target, exam.resources, exam.snapshot)
    try:
        with errors_blamed_on("lower", root, mute=False):
            lowered = call.run()
    except StageFailure as failure:
        return Evaluation().ended_by(_eager_failure(exam) or failure)
    source = call.sources[0]

    def rest(exam: Examination, exported: ExportedProgram) -> Evaluation:
        require_same_outputs(source.program, exported)
        quantized = None
        if _is_to_be_quantized(exam.model, exported):
            quantized = Quantized(source.program, Program(exported), source.constant_losses.copy)
        return exam.run(exported, quantized, lambda: lowered).with_files(source.files)

    with adopted(model, exam.case.layout, call) as as_exported:
        return _from_export(replace(exam, model=as_exported.on(exam.case.target)), rest)


def _eager_failure(exam: Examination) -> StageFailure | None:
    """A model that cannot run on this input says why more plainly than its export does."""
    try:
        run_eagerly(exam.model.module, exam.model.example, exam.resources.root)
    except StageFailure as failure:
        return failure
    return None
