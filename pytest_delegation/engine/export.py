"""The export stage, and the mistakes that only an exported graph shows."""

from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram

from ..graphs.exported import all_nodes, called_op, is_quantized, module_of, named_arguments
from ..inputs.example import Inputs
from ..isolation.blame import call_out
from ..records.errors import DelegationSetupError
from ..records.recipe import Recipe
from .eager import TRAINING_MODE, private_copy
from .model import ModelUnderTest
from .stage_errors import errors_blamed_on


def export_model(model: ModelUnderTest, root: Path) -> ExportedProgram:
    module = private_copy(model.module)
    with errors_blamed_on("export", root):
        exported = export(module, model.example, strict=model.recipe.strict)
    _require_eval_mode(exported)
    _require_fitting_recipe(exported, model.recipe)
    return exported


def export(model: nn.Module, inputs: Inputs, *, strict: bool) -> ExportedProgram:
    args, kwargs = inputs.copy().arguments()
    return call_out(torch.export.export, model, args, kwargs, strict=strict)


def _require_eval_mode(program: ExportedProgram) -> None:
    """Judge by the graph, because a converted model always has `.training == True`."""
    for node in all_nodes(program):
        op = called_op(node)
        if "dropout" not in op and "batch_norm" not in op:
            continue
        arguments = named_arguments(node)
        # Without running statistics, batch norm has training=True in eval mode too.
        if "running_mean" in arguments and arguments["running_mean"] is None:
            continue
        if arguments.get("train") or arguments.get("training"):
            advice = (
                " For a converted model, call torchao's move_exported_model_to_eval."
                if is_quantized(program)
                else " Functional calls need training=self.training."
            )
            place = module_of(node)[0] or "forward"
            raise DelegationSetupError(f"{op} in {place} {TRAINING_MODE}{advice}")


def _require_fitting_recipe(program: ExportedProgram, recipe: Recipe) -> None:
    if is_quantized(program) and recipe.quantizer:
        raise DelegationSetupError(
            "The model is already quantized, so quantizer would go unused. Drop it, "
            "or pass the float model."
        )
    if recipe.quantized_io and not recipe.quantize and not is_quantized(program):
        raise DelegationSetupError(
            "quantized_io=True needs a quantized model: drop quantize=False."
        )
