"""The eager and export stages, and the mistakes that only an exported graph shows."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram

from ..graphs.exported import all_nodes, is_quantized, short_name
from ..inputs.dynamic import for_export
from ..isolation.blame import call_out
from ..isolation.random_state import seed_all
from ..records.errors import DelegationSetupError, StageFailure
from ..records.recipe import Recipe
from .eager import private_copy, run_eagerly
from .model import ModelUnderTest
from .stage_errors import errors_blamed_on
from .training_mode import Outcome, require_no_training_ops, require_same_in_eval_mode

# What PyTorch's attention layers turn into without gradients. No backend takes them.
_FUSED_OPS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")
_NEEDS_GRADIENTS = (
    "Under torch.no_grad(), this model's attention is exported as one fused op that no backend "
    "takes. It was exported with gradients on instead. Do the same in your export script."
)


def export_model(model: ModelUnderTest, root: Path) -> tuple[ExportedProgram, list[str]]:
    """The program, and warnings about it."""
    warnings = []
    outcome = _attempt(model, root)
    if not model.gradients and _is_fused(outcome):
        # Tests run under no_grad out of habit, which must not fail a sound transformer.
        model = replace(model, gradients=True)
        outcome = _attempt(model, root)
        warnings = [] if _is_fused(outcome) else [_NEEDS_GRADIENTS]
    if isinstance(outcome, ExportedProgram):
        require_no_training_ops(outcome)
    require_same_in_eval_mode(
        model.module, outcome, lambda module: _attempt(replace(model, module=module), root), root
    )
    if isinstance(outcome, StageFailure):
        raise outcome
    _require_fitting_recipe(outcome, model.recipe)
    return outcome, warnings


def export(module: nn.Module, model: ModelUnderTest) -> ExportedProgram:
    """Export `module` with the example and the settings of `model`."""
    example = model.example.copy()
    shapes = for_export(model.dynamic_dims, example)
    with torch.set_grad_enabled(model.gradients):
        return call_out(
            torch.export.export,
            module,
            *example.arguments(),
            dynamic_shapes=shapes,
            strict=model.recipe.strict,
        )


def _attempt(model: ModelUnderTest, root: Path) -> Outcome:
    # Lazy layers draw their weights here.
    seed_all()
    try:
        run_eagerly(model.module, model.example, root)
        module = private_copy(model.module)
        with errors_blamed_on("export", root):
            return export(module, model)
    except StageFailure as failure:
        return failure


def _is_fused(outcome: Outcome) -> bool:
    nodes = all_nodes(outcome) if isinstance(outcome, ExportedProgram) else ()
    return any(short_name(node) in _FUSED_OPS for node in nodes)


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
