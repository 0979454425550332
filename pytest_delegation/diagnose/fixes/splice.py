"""Put the code of rewrites into a graph, and confirm that its floats stay the same."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection
from torch.fx import GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves

from ...graphs.exported import as_module, traced_size
from ...inputs.example import Inputs
from ...model import private_copy
from ..ops import Op, stored_value
from .edits import Edit, used_tensors

# What the new nodes give as their file. Their line is the position of their edit, from 1.
REWRITTEN = "rewritten"
_KEPT_META = ("nn_module_stack", "custom")
_RELATIVE_ERROR = 1e-4


class _Fragment(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: Any) -> Any:
        return tree_leaves(self.function(*tensors))


def spliced(module: GraphModule, edits: Sequence[Edit]) -> GraphModule:
    """Put the edits into `module`, whose nodes must have the same names as the edits' nodes."""
    # All definitions share one namespace, as they will in the user's file.
    namespace: dict[str, Any] = {"torch": torch, "F": F}
    for definition in (each for edit in edits for each in edit.code.definitions):
        exec(definition, namespace)
    nodes = {node.name: node for node in module.graph.nodes}
    fragments: dict[object, GraphModule] = {}
    for number, edit in enumerate(edits, start=1):
        for original in edit.ops:
            op = Op(tuple(nodes[node.name] for node in original.nodes))
            names = used_tensors(edit.code, op)
            source = f"lambda {', '.join(names)}: {edit.code.expression}"
            arguments = tuple(op.tensors[name] for name in names)
            key = source, repr(map_arg(arguments, lambda node: node.meta["val"]))
            if key not in fragments:
                fragments[key] = _traced(eval(source, namespace), arguments)
            _replace(module, op, fragments[key], tree_leaves(arguments), number)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def _traced(function: Callable[..., Any], arguments: tuple[Any, ...]) -> GraphModule:
    shapes = ShapesCollection()

    def like(node: Node) -> Any:
        value = node.meta["val"]
        example = torch.zeros([*map(traced_size, value.shape)], dtype=value.dtype)
        shapes[example] = [None if isinstance(size, int) else Dim.AUTO for size in value.shape]
        return example

    # Plain lists, since torch 2.10 recurses without end on the dynamic shapes of a graph's own.
    examples = tuple([*map(like, a)] if isinstance(a, list) else like(a) for a in arguments)
    fragment = torch.export.export(
        _Fragment(function), examples, dynamic_shapes=shapes, strict=False
    )
    return as_module(fragment)


def _replace(
    module: GraphModule, op: Op, fragment: GraphModule, arguments: list[Node], number: int
) -> None:
    graph, old = module.graph, op.result
    copies = dict(zip(fragment.graph.find_nodes(op="placeholder"), arguments, strict=True))
    with graph.inserting_before(old):
        for node in fragment.graph.nodes:
            if node.op == "get_attr":
                name = next(f"fixed_{n}" for n in count() if not hasattr(module, f"fixed_{n}"))
                setattr(module, name, stored_value(node))
                copies[node] = graph.get_attr(name)
            elif node.op == "call_function":
                copies[node] = copy = graph.node_copy(node, copies.__getitem__)
                copy.meta |= {key: old.meta[key] for key in _KEPT_META if key in old.meta}
                copy.meta["stack_trace"] = f'  File "{REWRITTEN}", line {number}, in forward\n'
    results = [copies[node] for node in tree_leaves(fragment.graph.output_node().args)]
    if isinstance(old.meta["val"], Tensor):
        old.replace_all_uses_with(results[0])
    for pick in list(old.users):
        if pick.users:
            pick.replace_all_uses_with(results[pick.args[1]])  # type: ignore[index]
    for node in reversed(op.nodes):
        graph.erase_node(node)


def computes_the_same(one: nn.Module, other: nn.Module, samples: Iterable[Inputs]) -> bool:
    # A call may change a buffer, so copies are run.
    one, other = private_copy(one), private_copy(other)
    with torch.no_grad():
        return all(
            _is_close(expected, actual)
            for sample in samples
            for expected, actual in zip(
                tree_leaves(sample.pass_to(one)), tree_leaves(sample.pass_to(other)), strict=True
            )
        )


def _is_close(expected: Any, actual: Any) -> bool:
    if not isinstance(expected, Tensor):
        return bool(expected == actual)
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(expected, actual)
    largest = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(actual, expected, rtol=0, atol=_RELATIVE_ERROR * largest, equal_nan=True)
