"""Read the dataflow of a lowered graph, with where each op came from.

The verdict is on the serialized program. This shows the ops of one that does not get that far.
"""

import operator
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from ...backends.roles import Placement, Step, role_on
from ...core.findings import Cause, CpuOp, ProgramTensor
from ...execute.graphs.exported import (
    CALL_DELEGATE,
    called_op,
    delegate_of,
    is_dequantize,
    is_float,
    is_quantize,
    schema_of,
    short_name,
    state_conversions,
    submodule_of,
    traced_size,
    user_inputs,
    user_outputs,
)
from ...execute.graphs.method import own_name
from ...execute.graphs.sources import called_function, place_of
from ...execute.layouts import dim_order_of, dtype_name
from ...upstream.export_script import rejection_of
from .dataflow import VIEW, FlowNode, Kind, op_node

_MEMORY_PLANNING = ("executorch.exir.memory.alloc", "executorch.exir.memory.free")
_COPIES = ("_to_copy", "_to_dim_order_copy")


def read_graph(program: ExportedProgram, target: Placement, root: Path) -> list[FlowNode]:
    reader = _Reader(target, state_conversions(program), root)
    for node in user_inputs(program):
        reader.add(node, _boundary("input", node, []))
    reader.read(program.graph_module)
    returned = [node for node in user_outputs(program) if isinstance(node, Node)]
    state = [n for n in program.graph.output_node().all_input_nodes if n not in returned]
    return [
        *reader.flow,
        FlowNode("inner", [reader.flow_node_of[node] for node in state]),
        *(_boundary("output", node, [reader.flow_node_of[node]]) for node in returned),
    ]


class _Reader:
    def __init__(self, target: Placement, converted: dict[Node, str], root: Path) -> None:
        self.flow: list[FlowNode] = []
        self.flow_node_of: dict[Node, FlowNode] = {}
        self._target = target
        self._converted = converted
        self._root = root

    def add(self, node: Node, flow_node: FlowNode) -> None:
        self.flow.append(flow_node)
        self.flow_node_of[node] = flow_node

    def read(self, module: GraphModule, *, is_branch: bool = False) -> None:
        for node in module.graph.nodes:
            if node in self.flow_node_of or (node.op == "output" and not is_branch):
                continue
            inputs = [self.flow_node_of[source] for source in node.all_input_nodes]
            if node.target is operator.getitem:
                self.flow_node_of[node] = inputs[0]
            elif branch := submodule_of(node):
                self.read(branch, is_branch=True)
                self.flow_node_of[node] = self.flow_node_of[branch.graph.output_node()]
            else:
                self.add(node, self._convert(node, inputs))

    def _convert(self, node: Node, inputs: list[FlowNode]) -> FlowNode:
        if node.op not in ("call_function", "call_module", "call_method"):
            return FlowNode("inner", inputs)
        op = called_op(node) or f"{node.op}.{node.target}"
        if op in _MEMORY_PLANNING:
            return FlowNode("inner")
        if op == CALL_DELEGATE:
            delegate = delegate_of(node)
            if reason := self._target.why_foreign(delegate.backend_id, delegate.compile_specs):
                return FlowNode(
                    "op", inputs, CpuOp(op=f"delegate.{delegate.backend_id}", reason=reason)
                )
            return FlowNode("delegate", inputs, detail=contents_of(delegate.original_module))
        # Serializing turns a view into an alias, unless the program returns it.
        is_alias = op == VIEW and all(user.op != "output" for user in node.users)
        role = role_on(self._target, Step(op, _tensors(node), is_alias))
        return op_node(describe_op(node, op, self._converted, self._root), inputs, role)


def describe_op(node: Node, op: str, converted: Mapping[Node, str], root: Path) -> CpuOp:
    """`converted` has the ops that convert a buffer, with its name."""
    cast = _cast(node)
    # Upstream explains a cast with the whole schema of its op, or not at all.
    reason = "it casts {} to {}".format(*cast) if cast else rejection_of(node)
    cause = Cause.UINT8_CAST if cast and cast[0] == "uint8" else None
    if cast and cast[0] == "int64" and (source := node.all_input_nodes[0]).op == "placeholder":
        reason, cause = (
            f"it casts the input {source.name} from int64 to {cast[1]}",
            Cause.INT64_INPUT,
        )
    if buffer := converted.get(node):
        buffer = own_name(buffer, ())
        reason = f"the buffer {buffer} is kept in float, and converted on each call"
    place = replace(place_of(node, root), op=op)
    return CpuOp(
        **vars(place),
        decomposed_from=_origin(node, op),
        reason=reason or None,
        cause=cause,
        buffer=buffer,
    )


def _tensors(node: Node) -> list[ProgramTensor]:
    values = tree_leaves([each.meta.get("val") for each in (*node.all_input_nodes, node)])
    return [
        ProgramTensor(
            shape=tuple(map(traced_size, value.shape)),
            dtype=dtype_name(value.dtype),
            dim_order=dim_order_of([*map(traced_size, value.stride())]),
        )
        for value in values
        if isinstance(value, Tensor) and value.layout == torch.strided
    ]


def _cast(node: Node) -> tuple[str, str] | None:
    """The dtypes from which and to which the node casts, if it is a cast."""
    if short_name(node) not in _COPIES:
        return None
    source, result = (dtype_name(n.meta["val"].dtype) for n in (node.all_input_nodes[0], node))
    return None if source == result else (source, result)


def _origin(node: Node, op: str) -> str | None:
    """The function that the user's code called, if the op goes by another name."""
    name = called_function(node)
    own = op.split(".")[1].strip("_")
    return name if name and name not in (own, own.removesuffix("_copy")) else None


def _boundary(kind: Kind, node: Node, inputs: list[FlowNode]) -> FlowNode:
    shape = getattr(node.meta.get("val"), "shape", None)
    detail = "" if shape is None else str(tuple(shape))
    return FlowNode(kind, inputs, detail=detail, is_float=is_float(node))


def contents_of(partition: ExportedProgram) -> str:
    ops = Counter(
        called_op(node).split(".")[1]
        for node in partition.graph.nodes
        if schema_of(node) and not is_quantize(node) and not is_dequantize(node)
    )
    return ", ".join(f"{count} {op}" for op, count in ops.most_common())
