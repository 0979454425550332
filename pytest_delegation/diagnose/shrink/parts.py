"""Make a model of some of a program's ops. It takes what the others gave them in the whole."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node

from ...engine.eager import private_copy
from ...engine.model import ModelUnderTest
from ...graphs.exported import upstream
from ...inputs.example import Inputs
from ...inputs.layouts import exact_copy
from ...isolation.blame import call_out
from ..ops import Op, computes, stored_value


def part_of(model: ModelUnderTest, whole: GraphModule, ops: Sequence[Op]) -> ModelUnderTest:
    kept = {node for op in ops for node in op.nodes if computes(node) or _is_used_pick(node)}
    outside = {source for node in kept for source in node.all_input_nodes} - kept
    stored = upstream(*(node for node in outside if stored_value(node) is not None))
    inputs = sorted(outside - stored)
    graph = Graph()
    copies = {node: graph.placeholder(f"input_{n}") for n, node in enumerate(inputs)}
    for node in sorted(kept | stored):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in sorted(kept) if kept.isdisjoint(node.users)))
    samples = model.compared_samples().values()
    example, *others = (_values(whole, sample, inputs) for sample in samples)
    return replace(
        model,
        module=GraphModule(whole, graph).eval(),
        example=example,
        calibration=None if model.calibration is None else others or None,
        evaluation=None if model.calibration is not None else others or None,
        filler_rows=0,
        metric=None,
        dynamic_dims=(),
        inputs_are_a_tuple=model.inputs_are_a_tuple or len(inputs) != 1,
    )


def _is_used_pick(node: Node) -> bool:
    return node.target is operator.getitem and bool(node.users)


def _values(whole: GraphModule, sample: Inputs, nodes: Sequence[Node]) -> Inputs:
    values: dict[Node, Any] = {}

    class Recorder(Interpreter):
        def run_node(self, n: Node) -> Any:
            value = super().run_node(n)
            if n in nodes:
                # A later op may write to it.
                values[n] = exact_copy(value) if isinstance(value, Tensor) else value
            return value

    with torch.no_grad():
        recorder = Recorder(private_copy(whole), graph=whole.graph)
        call_out(recorder.run, *sample.copy().leaves, enable_io_processing=False)
    return Inputs.of(tuple(values[node] for node in nodes))
