"""A graph as the user wrote it: one `Op` for each call of a torch function."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from ..execute.graphs.exported import (
    called_op,
    module_of,
    named_arguments,
    registered_path,
    schema_of,
    short_name,
    traced_shape,
    traced_size,
)
from ..execute.graphs.method import PREFIX
from ..execute.graphs.sources import called_function

# What `torch.tensor(...)` leaves in a graph.
_PASSING_ON = ("lift_fresh_copy", "detach")


@dataclass(frozen=True)
class Op:
    """The nodes that one call has left. `op["stride"]` is an argument, by its name in ATen."""

    nodes: tuple[Node, ...]
    # Set to treat it as the op that it is an alias of.
    renamed: str | None = None

    @cached_property
    def calls(self) -> list[Node]:
        """The nodes that compute something."""
        return [node for node in self.nodes if computes(node)]

    @property
    def result(self) -> Node:
        return self.calls[-1]

    @property
    def name(self) -> str:
        """The ATen op's name, or the function's if that makes several, as `normalize` does."""
        own = short_name(self.result) if len(self.calls) == 1 else called_function(self.result)
        return self.renamed or own

    @property
    def writes_in_place(self) -> bool:
        return called_op(self.result).rpartition(".")[0].endswith("_")

    def __getitem__(self, name: str) -> Any:
        return self._arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self._arguments.get(name, default)

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        for node in reversed(self.calls):
            declared = schema_of(node).arguments if schema_of(node) else ()
            arguments |= {each.name: each.default_value for each in declared}
            arguments |= named_arguments(node)
        return arguments

    @cached_property
    def tensor_names(self) -> list[str]:
        """The names of the arguments that are nodes or lists of nodes."""
        arguments = named_arguments(self.calls[0]).items()
        return [name for name, value in arguments if Node in map(type, tree_leaves(value))]

    @cached_property
    def tensors(self) -> dict[str, Any]:
        """The tensor arguments, by the names that they have in a rewrite. The first is `x`."""
        return {name if n else "x": self[name] for n, name in enumerate(self.tensor_names)}

    def optional(self, name: str) -> str:
        """The code for a tensor that may be left out, such as a bias."""
        return name if name in self.tensors else "None"

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(map(traced_size, self.tensors[name].meta["val"].shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shape_of("x")

    @property
    def result_shape(self) -> tuple[int, ...]:
        return tuple(map(traced_size, tree_leaves(self.result.meta["val"])[0].shape))

    @property
    def has_known_shapes(self) -> bool:
        nodes = [*self.calls, *(source for call in self.calls for source in call.all_input_nodes)]
        values = tree_leaves([node.meta.get("val") for node in nodes])
        return all(traced_shape(value) is not None for value in values)

    @property
    def uses_only_its_first_result(self) -> bool:
        picks = (node for node in self.nodes if node.target is operator.getitem)
        return all(pick.args[1] == 0 or not pick.users for pick in picks)

    def sizes(self, name: str, dims: int) -> tuple[int, ...]:
        """An argument such as a stride, with one number for each dimension."""
        value = self[name]
        values = (value,) if isinstance(value, int) else tuple(value)
        return values * dims if len(values) == 1 else values


def computes(node: Node) -> bool:
    is_call = node.op == "call_function" and node.target is not operator.getitem
    return is_call and node.meta.get("val") is not None and short_name(node) not in _PASSING_ON


def stored_value(node: Node) -> Any:
    """The constant or weight that a node stands for, or None if it is computed."""
    while short_name(node) in _PASSING_ON:
        node = node.all_input_nodes[0]
    if node.op != "get_attr":
        return None
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def ops_of(graph: Graph) -> list[Op]:
    return _grouped(graph, lambda node: node.meta.get("torch_fn") or node)


def aten_ops_of(graph: Graph) -> list[Op]:
    """Finer than `ops_of`: a function that makes several ATen ops is taken apart."""
    return _grouped(graph, lambda node: node)


def _grouped(graph: Graph, key: Callable[[Node], object]) -> list[Op]:
    def key_of_source(node: Node) -> object:
        return key(node.all_input_nodes[0] if node.target is operator.getitem else node)

    calls = [node for node in graph.nodes if node.op == "call_function"]
    ops = (Op(tuple(nodes)) for _, nodes in groupby(calls, key_of_source))
    return [op for op in ops if op.calls]


# Which ops are all that a layer of `torch.nn` does, so that a fix can replace the layer.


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
    caller = registered_path(stack[-2][1][0]) if len(stack) > 1 else ""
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
