"""Export the model, and refuse a graph that was traced in training mode."""

import torch
from torch import nn
from torch.export import ExportedProgram

from ..graphs.exported import all_nodes, called_op, is_quantized, module_of, named_arguments
from ..inputs.example import Inputs
from ..records.errors import DelegationSetupError

TRAINING_MODE = "is in training mode. Call .eval() on the model before you check it."


def export(model: nn.Module, inputs: Inputs, *, strict: bool) -> ExportedProgram:
    args, kwargs = inputs.copy().arguments()
    return torch.export.export(model, args, kwargs, strict=strict)


def require_eval_mode(program: ExportedProgram) -> None:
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
