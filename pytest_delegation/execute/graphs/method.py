"""One method of a model as a module of its own, since only a `forward` can be exported."""

import inspect
from collections.abc import Collection
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from ...upstream.blame import call_out
from .exported import all_nodes, called_op, short_name

# The wrapper's name for the model. It leads the names of the weights and buffers.
PREFIX = "whole."


class MethodOf(nn.Module):
    def __init__(self, model: nn.Module, method: str, written_back: tuple[str, ...]) -> None:
        super().__init__()
        self.whole, self.method, self.written_back = model, method, written_back
        self.training = model.training


def method_of(model: nn.Module, method: str, written_back: tuple[str, ...] = ()) -> MethodOf:
    """The method first writes each buffer in `written_back` to itself, to keep it a buffer."""

    def forward(self: MethodOf, *args: Any, **kwargs: Any) -> Any:
        for name in written_back:
            buffer = self.whole.get_buffer(name)
            buffer.copy_(buffer)
        called = self.whole if method == "forward" else getattr(self.whole, method)
        return call_out(called, *args, **kwargs)

    own = getattr(model, method)
    signature = inspect.signature(own.forward if isinstance(own, nn.Module) else own)
    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [first, *signature.parameters.values()]
    forward.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    # Reports name an op's module by its class.
    kind: type[MethodOf] = type(type(model).__name__, (MethodOf,), {"forward": forward})
    return kind(model, method, written_back)


def without_wrapper(module: nn.Module) -> nn.Module:
    return module.whole if isinstance(module, MethodOf) else module


def forget_wrapper(program: ExportedProgram) -> None:
    """Give each op the module path that it has in the model. Quantizers choose ops by that."""
    for node in all_nodes(program):
        if stack := node.meta.get("nn_module_stack"):
            node.meta["nn_module_stack"] = {
                key: (path.replace(PREFIX, "", 1), kind)
                for key, (path, kind) in stack.items()
                if f"{path}." != PREFIX
            }


def own_name(buffer: str, names: Collection[str]) -> str:
    """A buffer's name among the model's `names`, whatever wrapper it was exported from."""
    buffer = buffer.removeprefix(PREFIX)
    return max((n for n in names if f".{buffer}".endswith(f".{n}")), key=len, default=buffer)


_FILLS_AND_COPIES = {
    *("zero", "fill", "full", "zeros", "ones", "scalar_tensor", "lift_fresh_copy"),
    *("full_like", "zeros_like", "ones_like", "new_full", "new_zeros", "new_ones", "empty"),
    *("copy", "clone", "detach", "alias", "select", "slice", "expand", "view", "_clone_dim_order"),
    *("select_copy", "slice_copy", "expand_copy", "view_copy", "_empty_dim_order", "et_view"),
    *("select_scatter", "slice_scatter"),
}


def only_fills_or_copies(op: str) -> bool:
    return [*op.split("."), ""][1].rstrip("_") in _FILLS_AND_COPIES


def computes_nothing(program: ExportedProgram) -> bool:
    """Whether the program only fills or copies tensors, as a `reset` does."""
    calls = (node for node in all_nodes(program) if called_op(node))
    return all(only_fills_or_copies(called_op(n)) or "assert" in short_name(n) for n in calls)
