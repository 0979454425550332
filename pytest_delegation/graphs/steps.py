"""A lowered program as plain steps, whether it was read from a graph or from a `.pte`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ..records.result import CpuOp, Findings, GraphNode

# "inner" is any other value or sink: a weight, a buffer, the argument of a branch.
Kind = Literal["input", "output", "inner", "delegate", "quantize", "dequantize", "op"]
# Given a delegate's backend id and compile specs: why it would not run on the target, if so.
WhyForeign = Callable[[str, Sequence[Any]], str | None]

_BOUNDARY_REASON = "quantized_io=True accepts no conversion at the program's inputs and outputs"
_CONVERSION_REASON = "it is neither at the program's boundary nor part of a CPU op"


@dataclass(eq=False)
class Step:
    kind: Kind
    inputs: list[Step] = field(default_factory=list)
    op: CpuOp | None = None
    detail: str = ""


def op_step(op: CpuOp, inputs: list[Step]) -> Step:
    kind: Kind = "op"
    if op.op.startswith("quantized_decomposed.quantize_"):
        kind = "quantize"
    elif op.op.startswith("quantized_decomposed.dequantize_"):
        kind = "dequantize"
    return Step(kind, inputs, op)


def survey(methods: dict[str, list[Step]], *, quantized_io: bool) -> Findings:
    """Count the delegates and find the ops that fall back, in every method."""
    fallbacks: dict[Step, CpuOp] = {}
    for method, steps in methods.items():
        users: dict[Step, list[Step]] = {step: [] for step in steps}
        for step in steps:
            for source in step.inputs:
                users.setdefault(source, []).append(step)
        for step in steps:
            if op := _fallback(step, users[step], quantized_io):
                fallbacks[step] = replace(op, method=method)
    counts = {name: sum(s.kind == "delegate" for s in steps) for name, steps in methods.items()}
    return Findings(
        delegates=sum(counts.values()),
        methods_without_delegate=tuple(name for name, count in counts.items() if not count),
        cpu_ops=tuple(fallbacks.values()),
        graph=_picture([step for steps in methods.values() for step in steps], fallbacks),
    )


def _fallback(step: Step, users: list[Step], quantized_io: bool) -> CpuOp | None:
    if step.op is None or step.kind == "op":
        return step.op
    if step.kind == "quantize":
        neighbours, boundary = {source.kind for source in step.inputs[:1]}, "input"
    else:
        neighbours, boundary = {user.kind for user in users}, "output"
    if boundary in neighbours and quantized_io:
        return replace(step.op, reason=_BOUNDARY_REASON)
    if neighbours and neighbours <= {boundary, "op"}:
        return None
    return replace(step.op, reason=step.op.reason or _CONVERSION_REASON)


def _picture(steps: list[Step], fallbacks: dict[Step, CpuOp]) -> tuple[GraphNode, ...]:
    """Inputs, outputs, delegates and CPU ops. Edges pass through all other steps."""
    nodes: list[GraphNode] = []
    reaches: dict[Step, set[int]] = {}
    for step in steps:
        inputs = {node for source in step.inputs for node in reaches.get(source, ())}
        edges = tuple(sorted(inputs))
        if op := fallbacks.get(step):
            nodes.append(GraphNode(kind="cpu", label=op.op, detail=op.module or "", inputs=edges))
        elif step.kind == "input" or step.kind == "output" or step.kind == "delegate":
            nodes.append(
                GraphNode(kind=step.kind, label=step.kind, detail=step.detail, inputs=edges)
            )
        else:
            reaches[step] = inputs
            continue
        reaches[step] = {len(nodes) - 1}
    return tuple(nodes)
