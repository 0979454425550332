"""The export stage, and the mistakes that only an exported graph shows."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram

from ..accuracy.measure import require_measurable
from ..case import Case
from ..errors import DelegationSetupError, StageFailure
from ..findings import Findings
from ..graphs.exported import all_nodes, is_quantized, module_of, short_name, size_ranges
from ..graphs.method import MethodOf, computes_nothing, forget_wrapper
from ..inputs.dynamic import for_export
from ..isolation.blame import call_out
from ..isolation.global_state import seed_all
from ..model import ModelUnderTest, private_copy
from ..placement.reasons import mode_blocks
from ..programs import Exported
from ..recipe import Recipe
from ..session import Session
from ..stage_errors import errors_blamed_on, method_named
from .eager import eager_failure, run_eagerly
from .files import StageFiles
from .training_mode import Outcome, require_no_training_ops, require_same_in_eval_mode

# What PyTorch's attention layers turn into without gradients. No backend takes them.
_FUSED_OPS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")
_NEEDS_GRADIENTS = (
    "Under torch.no_grad(), this model's attention is exported as one fused op that no backend "
    "takes. It was exported with gradients on instead. Do the same in your export script."
)


def export_methods(
    model: ModelUnderTest, case: Case, session: Session, files: StageFiles
) -> dict[str, Exported]:
    exported = {}
    for name, each in model.by_method.items():
        with method_named(each.method):
            run_eagerly(each, session)
            exported[name] = export(each, case, session, files)
    return exported


def export(model: ModelUnderTest, case: Case, session: Session, files: StageFiles) -> Exported:
    root, warnings = session.root, []
    program = _attempt(model, root)
    if not model.gradients and _is_fused(program):
        # Tests run under no_grad out of habit, which must not fail a sound transformer.
        model = replace(model, gradients=True)
        program = _attempt(model, root)
        warnings = [] if _is_fused(program) else [_NEEDS_GRADIENTS]
    _require_converted(model.module, program)
    if isinstance(program, ExportedProgram):
        require_no_training_ops(program)

    def run_and_export(module: nn.Module) -> Outcome:
        failure = eager_failure(module, model.example, root)
        return failure or _attempt(replace(model, module=module), root)

    require_same_in_eval_mode(model.module, program, run_and_export, root)
    if isinstance(program, StageFailure):
        raise program
    _require_fitting_recipe(program, model.recipe)
    # Arm's quantizer would drop the fill of a buffer, and leave such a method empty.
    is_idle = model.method is not None and computes_nothing(program)
    if not is_idle:
        require_measurable(model, case, program)
    files.keep_program("exported", program, model.method)
    came_quantized = is_quantized(program)
    needs_quantizing = model.recipe.quantize and not came_quantized and not is_idle
    return Exported(
        program=program,
        needs_quantizing=needs_quantizing,
        ends_up_quantized=needs_quantizing or came_quantized,
        computes_nothing=is_idle,
        mode_blocks=mode_blocks(program, root) if needs_quantizing else {},
        findings=Findings(warnings=(*warnings, *_unbounded_dims(program))),
    )


def export_module(module: nn.Module, model: ModelUnderTest) -> ExportedProgram:
    """Export `module` with the example and the settings of `model`."""
    example = model.example.copy()
    shapes = for_export(model.dynamic_dims, example)
    with torch.set_grad_enabled(model.gradients):
        program = call_out(
            torch.export.export,
            module,
            *example.arguments(),
            dynamic_shapes=shapes,
            strict=model.recipe.strict,
        )
    if isinstance(module, MethodOf):
        forget_wrapper(program)
    return program


def _attempt(model: ModelUnderTest, root: Path) -> ExportedProgram | StageFailure:
    # Lazy layers draw their weights here.
    seed_all()
    try:
        module = private_copy(model.module)
        with errors_blamed_on("export", root):
            return export_module(module, model)
    except StageFailure as failure:
        return failure


def _is_fused(outcome: Outcome) -> bool:
    nodes = all_nodes(outcome) if isinstance(outcome, ExportedProgram) else ()
    return any(short_name(node) in _FUSED_OPS for node in nodes)


def _require_converted(module: nn.Module, outcome: Outcome) -> None:
    """A model may hold observers that it never calls, so those alone are no mistake."""
    observers = {
        path
        for path, each in module.named_modules()
        # By name, since torch and torchao each have these classes.
        if {"FakeQuantizeBase", "ObserverBase"} & {kind.__name__ for kind in type(each).__mro__}
    }
    is_prepared = bool(observers)
    if isinstance(outcome, ExportedProgram):
        is_prepared = any(
            "fake_quant" in short_name(node) or module_of(node)[0] in observers
            for node in all_nodes(outcome)
        )
    if is_prepared:
        raise DelegationSetupError(
            "The model is prepared for quantizing and was never converted: it still has its "
            "observers or fake quantizers. After training or calibrating, check this instead:\n"
            "    move_exported_model_to_eval(convert_pt2e(prepared))\n"
            "ExecuTorch takes only what torchao's prepare_qat_pt2e or prepare_pt2e has prepared."
        )


def _require_fitting_recipe(program: ExportedProgram, recipe: Recipe) -> None:
    if is_quantized(program) and recipe.quantizer:
        raise DelegationSetupError(
            "The model is already quantized, so quantizer would go unused. Drop it, "
            "or pass the float model."
        )
    if recipe.quantized_io and not (recipe.quantize or recipe.lower or is_quantized(program)):
        raise DelegationSetupError(
            "quantized_io=True needs a quantized model: drop quantize=False, "
            "or give a Backend its quantizer."
        )


def _unbounded_dims(exported: ExportedProgram) -> list[str]:
    return [
        f"Dim {dim} of input {position} has no max, so ExecuTorch picks one, which can be as low "
        "as the example's size. No larger size was compared. Give its Dim a max."
        for position, dims in enumerate(size_ranges(exported))
        for dim, sizes in dims.items()
        if sizes.most is None
    ]
