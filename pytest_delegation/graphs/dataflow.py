"""The flow of data through a lowered program, whether it was read from a graph or from a `.pte`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ..records.result import CpuOp, Findings, GraphNode, StageError
from .conversions import DEQUANTIZE_OPS, QUANTIZE_OPS

# "inner" is any other value or sink: a weight, a buffer, the argument of a branch.
Kind = Literal["input", "output", "inner", "delegate", "quantize", "dequantize", "op"]
# Given a delegate's backend id and compile specs: why it would not run on the target, if so.
WhyForeign = Callable[[str, Sequence[Any]], str | None]

_BOUNDARY_REASON = "quantized_io=True accepts no conversion at the program's inputs and outputs"
_STAYS_FLOAT = "quantized_io=True, but the program takes or returns floats: {}."
_CONVERSION_REASON = "it is neither at the program's boundary nor part of a CPU op"


@dataclass(eq=False)
class FlowNode:
    kind: Kind
    inputs: list[FlowNode] = field(default_factory=list)
    op: CpuOp | None = None
    detail: str = ""
    # Known for inputs and outputs.
    is_float: bool = False


def op_node(op: CpuOp, inputs: list[FlowNode]) -> FlowNode:
    kind: Kind = "op"
    if op.op.startswith(QUANTIZE_OPS):
        kind = "quantize"
    elif op.op.startswith(DEQUANTIZE_OPS):
        kind = "dequantize"
    return FlowNode(kind, inputs, op)


def find_fallbacks(methods: dict[str, list[FlowNode]], *, quantized_io: bool) -> Findings:
    """Count the delegates and find the ops that fall back, in every method."""
    fallbacks: dict[FlowNode, CpuOp] = {}
    floats = []
    for method, flow in methods.items():
        users: dict[FlowNode, list[FlowNode]] = {node: [] for node in flow}
        for node in flow:
            for source in node.inputs:
                users.setdefault(source, []).append(node)
        for node in flow:
            if op := _fallback(node, users[node], quantized_io):
                fallbacks[node] = replace(op, method=method)
        if quantized_io:
            floats += _unconverted_floats(method, flow, users)
    counts = {name: sum(s.kind == "delegate" for s in flow) for name, flow in methods.items()}
    return Findings(
        delegates=sum(counts.values()),
        methods_without_delegate=tuple(name for name, count in counts.items() if not count),
        cpu_ops=tuple(fallbacks.values()),
        error=StageError(stage="lower", message=_STAYS_FLOAT.format(", ".join(floats)))
        if floats
        else None,
        graph=_picture([node for flow in methods.values() for node in flow], fallbacks),
    )


def _fallback(node: FlowNode, users: list[FlowNode], quantized_io: bool) -> CpuOp | None:
    if node.op is None or node.kind == "op":
        return node.op
    if node.kind == "quantize":
        neighbours, boundary = {source.kind for source in node.inputs[:1]}, "input"
    else:
        neighbours, boundary = {user.kind for user in users}, "output"
    if boundary in neighbours and quantized_io:
        return replace(node.op, reason=_BOUNDARY_REASON)
    if neighbours and neighbours <= {boundary, "op"}:
        return None
    return replace(node.op, reason=node.op.reason or _CONVERSION_REASON)


def _unconverted_floats(
    method: str, flow: list[FlowNode], users: dict[FlowNode, list[FlowNode]]
) -> list[str]:
    """Float inputs and outputs that no conversion shows up, as when a delegate takes floats."""
    names = []
    for side in ("input", "output"):
        for position, node in enumerate(node for node in flow if node.kind == side):
            neighbours = {other.kind for other in (*node.inputs, *users[node])}
            if node.is_float and not neighbours & {"quantize", "dequantize"}:
                names.append(f"{side} {position}" + f" of {method}" * (method != "forward"))
    return names


def _picture(flow: list[FlowNode], fallbacks: dict[FlowNode, CpuOp]) -> tuple[GraphNode, ...]:
    """Inputs, outputs, delegates and CPU ops. Edges pass through all other nodes."""
    boxes: list[GraphNode] = []
    reaches: dict[FlowNode, set[int]] = {}
    for node in flow:
        inputs = {box for source in node.inputs for box in reaches.get(source, ())}
        edges = tuple(sorted(inputs))
        if op := fallbacks.get(node):
            boxes.append(GraphNode(kind="cpu", label=op.op, detail=op.module or "", inputs=edges))
        elif node.kind == "input" or node.kind == "output" or node.kind == "delegate":
            boxes.append(
                GraphNode(kind=node.kind, label=node.kind, detail=node.detail, inputs=edges)
            )
        else:
            reaches[node] = inputs
            continue
        reaches[node] = {len(boxes) - 1}
    return tuple(boxes)
