"""Put the code of rewrites into a graph."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves

from ...execute.graphs.exported import as_module, called_op, traced_size
from ...execute.graphs.method import own_name
from ...upstream.blame import call_out
from ...upstream.export_script import exports_through
from ..code import run_code
from ..ops import Op, stored_value
from .edits import Edit, used_tensors

# What the new nodes give as their file. Their line is the position of their edit, from 1.
REWRITTEN = "rewritten"
_KEPT_META = ("nn_module_stack", "custom")


def lower_with_edits(
    lower: Callable[..., Any],
    edits: Sequence[Edit],
    originals: Sequence[GraphModule],
    model: nn.Module,
) -> Callable[..., Any]:
    """The user's function, with the edits in each graph that it exports like one of `originals`.

    The function takes the whole model and wraps each method itself, so it cannot be given a graph.
    """
    names = model.state_dict().keys()

    def outline(module: GraphModule) -> list[str]:
        stored = (own_name(str(n.target), names) for n in module.graph.find_nodes(op="get_attr"))
        return [*sorted(stored), *(node.name for node in module.graph.nodes if called_op(node))]

    def export_and_splice(
        export: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        theirs = as_module(program := call_out(export, module, *args, **kwargs))
        for original in (each for each in originals if outline(each) == outline(theirs)):
            return call_out(export, spliced(theirs, edits, original.graph), *args, **kwargs)
        return program

    def lower_mended(*args: Any, **kwargs: Any) -> Any:
        with exports_through(export_and_splice):
            return call_out(lower, *args, **kwargs)

    return lower_mended


class _Fragment(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: Any) -> Any:
        return tree_leaves(self.function(*tensors))


def spliced(module: GraphModule, edits: Sequence[Edit], graph: Graph) -> GraphModule:
    """Put into `module` the edits of the ops in `graph`, whose nodes have the same names."""
    definitions = [each for edit in edits for each in edit.code.definitions]
    nodes = {node.name: node for node in module.graph.nodes}
    fragments: dict[object, GraphModule] = {}
    for number, edit in enumerate(edits, start=1):
        for original in (each for each in edit.ops if each.result.graph is graph):
            op = Op(tuple(nodes[node.name] for node in original.nodes))
            names = used_tensors(edit.code, op)
            source = f"lambda {', '.join(names)}: {edit.code.expression}"
            arguments = tuple(op.tensors[name] for name in names)
            key = source, repr(map_arg(arguments, lambda node: node.meta["val"]))
            if key not in fragments:
                namespace = run_code([*definitions, f"rewritten = {source}"], F=F)
                fragments[key] = _traced(namespace["rewritten"], arguments)
            _replace(module, op, fragments[key], tree_leaves(arguments), number)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def _traced(function: Callable[..., Any], arguments: tuple[Any, ...]) -> GraphModule:
    shapes = ShapesCollection()

    def like(node: Node) -> Any:
        value = node.meta["val"]
        example = torch.zeros([*map(traced_size, value.shape)], dtype=value.dtype)
        shapes[example] = [
            Dim.STATIC if isinstance(size, int) else Dim.AUTO for size in value.shape
        ]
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
