"""The flow of data through a lowered program, whether it was read from a graph or from a `.pte`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from ...backends.roles import Role
from ...core.findings import (
    DEQUANTIZE_OPS,
    QUANTIZE_OPS,
    CpuOp,
    DeviceFault,
    FaultKind,
    Findings,
    GraphNode,
    MethodFindings,
    StageError,
)
from ...execute.graphs.method import only_fills_or_copies

# "inner" is any other value or sink: a weight, a buffer, the argument of a branch.
# "view" is one that the partitioner has left, and for which the `.pte` needs no instruction.
Kind = Literal[
    "input", "output", "inner", "delegate", "kernel", "move", "view", "quantize", "dequantize", "op"
]

VIEW = "aten.view_copy.default"

_BOUNDARY_REASON = "quantized_io=True accepts no conversion at the program's inputs and outputs"
_STAYS_FLOAT = "quantized_io=True, but the program takes or returns floats: {}."
_CONVERSION_REASON = "it is neither at the program's boundary nor part of a CPU op"


@dataclass(eq=False)
class FlowNode:
    kind: Kind
    inputs: list[FlowNode] = field(default_factory=list)
    op: CpuOp | None = None
    detail: str = ""
    # Only inputs and outputs have their dtype noted.
    is_float: bool = False
    faults: list[DeviceFault] = field(default_factory=list)


def op_node(op: CpuOp, inputs: list[FlowNode], role: Role) -> FlowNode:
    if role.kind == "sizes":
        # No data flows through it.
        return FlowNode("inner")
    faults = [fault_of(op, role.fault, str(role.remark))] if role.fault else []
    if op.op.startswith(QUANTIZE_OPS):
        return FlowNode("quantize", inputs, op, faults=faults)
    if op.op.startswith(DEQUANTIZE_OPS):
        return FlowNode("dequantize", inputs, op, faults=faults)
    if role.kind == "op" and not op.reason:
        op = replace(op, reason=role.remark, cause=role.cause)
    return FlowNode(role.kind, inputs, op, faults=faults)


def fault_of(op: CpuOp, kind: FaultKind, problem: str) -> DeviceFault:
    place = vars(op.bare())
    return DeviceFault(
        **place, kind=kind, problem=problem, decomposed_from=op.decomposed_from, method=op.method
    )


def find_fallbacks(
    methods: dict[str, list[FlowNode]], *, quantized_io: bool, has_delegates: bool = True
) -> Findings:
    """Count the delegates or kernels and find the ops that fall back, in every method."""
    fallbacks: dict[FlowNode, CpuOp] = {}
    floats = []
    for method, flow in methods.items():
        users: dict[FlowNode, list[FlowNode]] = {node: [] for node in flow}
        for node in flow:
            for source in node.inputs:
                users.setdefault(source, []).append(node)
        _settle_views(flow, users)
        for node in flow:
            if op := _fallback(node, users, quantized_io):
                fallbacks[node] = replace(op, method=method)
        if quantized_io:
            floats += _unconverted_floats(method, flow, users)
    nodes = [node for flow in methods.values() for node in flow]
    wanted = "delegate" if has_delegates else "kernel"
    counts = {name: sum(s.kind == wanted for s in flow) for name, flow in methods.items()}
    return Findings(
        delegates=sum(counts.values()) if has_delegates else 0,
        optimized_ops=None if has_delegates else sum(counts.values()),
        methods_without_delegate=tuple(
            name
            for name, count in counts.items()
            if not count and not (len(methods) > 1 and _computes_nothing(methods[name]))
        ),
        methods=()
        if methods.keys() <= {"forward"}
        else tuple(
            MethodFindings(name=n, delegates=count * has_delegates) for n, count in counts.items()
        ),
        cpu_ops=tuple(fallbacks.values()),
        device_faults=tuple(
            replace(fault, method=method)
            for method, flow in methods.items()
            for node in flow
            for fault in node.faults
        ),
        error=StageError(stage="lower", message=_STAYS_FLOAT.format(", ".join(floats)))
        if floats
        else None,
        graph=_picture(nodes, fallbacks),
    )


def _computes_nothing(flow: list[FlowNode]) -> bool:
    """A method that only fills a buffer, as `reset` does, has nothing that a device could take."""
    return all(only_fills_or_copies(node.op.op) for node in flow if node.op and node.kind != "move")


def _settle_views(flow: list[FlowNode], users: dict[FlowNode, list[FlowNode]]) -> None:
    """A view without an instruction is free, unless data is made float and back for its sake."""
    for node in flow:
        if node.kind == "view":
            neighbours = {other.kind for other in (*node.inputs, *users[node])}
            node.kind = "op" if {"dequantize", "quantize"} <= neighbours else "move"


def _fallback(
    node: FlowNode, users: dict[FlowNode, list[FlowNode]], quantized_io: bool
) -> CpuOp | None:
    if node.op is None or node.kind not in ("quantize", "dequantize"):
        return node.op if node.kind == "op" else None
    if node.kind == "quantize":
        neighbours, boundary = _past_moves(node, lambda each: each.inputs[:1]), "input"
    else:
        neighbours, boundary = _past_moves(node, users.__getitem__), "output"
    if boundary in neighbours and quantized_io:
        return replace(node.op, reason=_BOUNDARY_REASON)
    if neighbours and neighbours <= {boundary, "op"}:
        return None
    return replace(node.op, reason=node.op.reason or _CONVERSION_REASON)


def _past_moves(node: FlowNode, neighbours: Callable[[FlowNode], list[FlowNode]]) -> set[Kind]:
    """The kinds of its neighbours, and in place of a move those of the move's."""
    return {
        kind
        for other in neighbours(node)
        for kind in (_past_moves(other, neighbours) if other.kind == "move" else [other.kind])
    }


def _unconverted_floats(
    method: str, flow: list[FlowNode], users: dict[FlowNode, list[FlowNode]]
) -> list[str]:
    """Float inputs and outputs that no conversion shows up, as when a delegate takes floats."""
    names = []
    for side in ("input", "output"):
        for position, node in enumerate(node for node in flow if node.kind == side):
            neighbours = {other.kind for other in (*node.inputs, *users[node])}
            if node.is_float and not neighbours & {"quantize", "dequantize"}:
                name = f"{side} {position}"
                names.append(name if method == "forward" else f"{name} of {method}")
    return names


def _picture(flow: list[FlowNode], fallbacks: dict[FlowNode, CpuOp]) -> tuple[GraphNode, ...]:
    """Inputs, outputs, delegates, kernels and CPU ops. Edges pass through all other nodes."""
    boxes: list[GraphNode] = []
    reaches: dict[FlowNode, set[int]] = {}
    for node in flow:
        inputs = {box for source in node.inputs for box in reaches.get(source, ())}
        edges = tuple(sorted(inputs))
        if op := fallbacks.get(node):
            boxes.append(GraphNode(kind="cpu", label=op.op, detail=op.module or "", inputs=edges))
        elif node.kind == "kernel" and (op := node.op):
            boxes.append(
                GraphNode(kind="kernel", label=op.op, detail=op.module or "", inputs=edges)
            )
        elif node.kind == "input" or node.kind == "output" or node.kind == "delegate":
            boxes.append(
                GraphNode(kind=node.kind, label=node.kind, detail=node.detail, inputs=edges)
            )
        else:
            reaches[node] = inputs
            continue
        reaches[node] = {len(boxes) - 1}
    return tuple(boxes)
