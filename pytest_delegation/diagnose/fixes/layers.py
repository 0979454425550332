"""Which ops are all that a layer of `torch.nn` does, so that a fix can replace the layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from ...graphs.exported import module_of
from ...graphs.method import PREFIX
from ..ops import Op


@dataclass(frozen=True)
class Layer:
    path: str
    class_name: str
    # The path of the module that calls it.
    caller: str
    # Tells apart the calls of one layer.
    call: str
    # The paths under which the same layer is registered too.
    also_at: tuple[str, ...] = ()

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(sorted({self.path, *self.also_at}))


def layer_of(op: Op) -> Layer | None:
    stack = list((op.result.meta.get("nn_module_stack") or {}).items())
    path, class_name = module_of(op.result)
    if not class_name or not str(stack[-1][1][1]).startswith("torch.nn.modules."):
        return None
    caller = stack[-2][1][0] if len(stack) > 1 else ""
    return Layer(path or "", class_name, caller, "/".join(key for key, _ in stack))


def is_whole_layer(op: Op, ops: Sequence[Op]) -> bool:
    layer = layer_of(op)
    # A recurrent layer makes its first state itself, and so does its rewrite.
    beside = (each for each in ops if each != op and each.name != "zeros")
    return layer is not None and all(layer_of(each) != layer for each in beside)


def attribute_of(layer: Layer, argument: Any, owner: str) -> str | None:
    """`self.weight`, or a list of such, if the argument is what the layer holds."""
    if isinstance(argument, list | tuple):
        parts = [attribute_of(layer, each, owner) for each in argument]
        return f"[{', '.join(map(str, parts))}]" if all(parts) else None
    if not isinstance(argument, Node) or argument.op != "get_attr":
        return None
    path, _, name = str(argument.target).removeprefix(PREFIX).rpartition(".")
    return f"{owner}.{name}" if path in layer.paths else None
