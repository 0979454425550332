"""Refuse a model whose graph is not the one that it has in eval mode."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node, map_arg

from ..core.errors import DelegationSetupError, StageFailure, Uncacheable
from ..core.wording import module_name
from ..execute.graphs.exported import all_nodes, called_op, is_quantized, module_of, named_arguments
from ..execute.graphs.sources import place_of
from ..model.model import in_eval_mode
from .cache.fingerprint import digest

TRAINING_MODE = "is in training mode. Call .eval() on the model before you check it."


# What a stage made of the model. The eager stage gives None if the model runs.
Outcome = ExportedProgram | StageFailure | None


def require_no_training_ops(program: ExportedProgram) -> None:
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
            place = module_name(module_of(node)[0] or "forward")
            raise DelegationSetupError(f"{op} in {place} {TRAINING_MODE}{advice}")


def require_same_in_eval_mode(
    model: nn.Module, outcome: Outcome, attempt: Callable[[nn.Module], Outcome], root: Path
) -> None:
    """`outcome` is what `attempt` gave for the model as it is."""
    training = [name for name, module in _switchable(model) if module.training]
    if not training:
        return
    if difference := _difference(outcome, attempt(in_eval_mode(model)), root):
        subject = f"The module {module_name(training[0])}" if training[0] else "The model"
        raise DelegationSetupError(f"{subject} {TRAINING_MODE}\n{difference}")


def _switchable(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    if not _is_exported(module):
        yield name, module
        for child_name, child in module.named_children():
            yield from _switchable(child, f"{name}.{child_name}".lstrip("."))


def _is_exported(module: nn.Module) -> bool:
    """An exported module has its mode baked in."""
    return isinstance(module, GraphModule) and any(
        node.meta.get("val") is not None for node in module.graph.find_nodes(op="placeholder")
    )


def _difference(given: Outcome, in_eval: Outcome, root: Path) -> str | None:
    if isinstance(given, StageFailure):
        if isinstance(in_eval, StageFailure) and _place(in_eval) == _place(given):
            return None
        return f"In training mode it fails{_place(given)}: {given.error.message.splitlines()[0]}"
    if isinstance(in_eval, StageFailure):
        return f"In eval mode it fails{_place(in_eval)}: {in_eval.error.message.splitlines()[0]}"
    if given is None or in_eval is None:
        return None
    for pair in zip_longest(_steps(in_eval), _steps(given), fillvalue=(None, None)):
        if pair[0][1] != pair[1][1]:
            calls = [node for node, _ in pair if node is not None and called_op(node)]
            place = f", from {place_of(calls[0], root).title} on" if calls else ""
            return f"In eval mode it has another graph{place}."
    with suppress(Uncacheable):
        if _weights(given) != _weights(in_eval):
            return "In eval mode it has other weights."
    return None


def _place(failure: StageFailure) -> str:
    source = failure.error.source
    return f" in stage {failure.error.stage}{f' at {source}' if source else ''}"


def _steps(program: ExportedProgram) -> Iterator[tuple[Any, Any]]:
    """Each node, with what it computes."""
    for node in all_nodes(program):
        arguments: Any = named_arguments(node) or {"": (node.args, node.kwargs)}
        # A recurrent layer passes on the flag, and uses it only for its dropout.
        if arguments.get("dropout") == 0:
            arguments = {name: value for name, value in arguments.items() if name != "train"}
        yield node, (called_op(node) or node.target, repr(map_arg(arguments, _name)))


def _name(node: Node) -> str:
    return node.name


def _weights(program: ExportedProgram) -> str:
    return digest(program.state_dict, program.constants)
