"""Cut a failing model down to the fewest ops that fail alike."""

import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node

from ..case import Case
from ..graphs.exported import upstream
from ..graphs.sources import place_of
from ..inputs.example import Inputs
from ..inputs.layouts import exact_copy
from ..isolation.blame import call_out
from ..model import ModelUnderTest, private_copy
from ..options import ACCURACY_LIMITS, BUDGETS, Options
from ..result import Shrunk
from .failure import FailedCase, Trials, fails_alike
from .ops import Op, aten_ops_of, computes, stored_value

MOST_TRIALS = 60
# No trial begins later than this after the first.
SECONDS = 900


@dataclass(frozen=True)
class Part:
    model: ModelUnderTest
    case: Case
    described: Shrunk


@dataclass(frozen=True)
class Kept:
    # The positions of the kept ops among those of the whole program.
    positions: tuple[int, ...]
    layout: str
    cut_short: bool


def smallest_part(failed: FailedCase) -> Part | None:
    """The fewest ops that fail alike, or None if the fault is the whole model's, as a budget is."""
    if not failed.result.is_broken or failed.result.spoilt_state or failed.result.unshared_buffers:
        return None
    original, failed = failed.model, failed.at_one_size()
    whole = failed.module()
    if not (ops := tuple(aten_ops_of(whole.graph))):
        return None
    model = failed.model.in_layout(failed.case.layout)
    # The part's inputs have the strides that they had inside the whole.
    case = replace(failed.case, layout="given", options=_without_limits(failed.case.options))
    trials = Trials(failed, most=MOST_TRIALS, seconds=SECONDS)

    def fails(some: tuple[Op, ...]) -> bool:
        result = None if trials.cut_short else trials.check(part_of(model, whole, some), case)
        return result is not None and fails_alike(failed.result, result)

    def search() -> Kept:
        positions = tuple(map(ops.index, fewest(ops, fails)))
        return Kept(positions, failed.case.layout, trials.cut_short)

    def ops_at(kept: Kept) -> tuple[Op, ...]:
        return tuple(op for position, op in enumerate(ops) if position in kept.positions) or ops

    kept = failed.remembered(Kept, search)
    # What was found in another layout is only a guess for this one.
    if kept.layout != failed.case.layout and not fails(ops_at(kept)):
        kept = search()
    some = ops_at(kept)
    places = tuple(place_of(op.result, failed.session.root) for op in some)
    described = Shrunk(
        ops=tuple(place.op for place in places),
        source=next((place.source for place in places if place.source), None),
        places=places,
        ops_before=len(ops),
        cut_short=kept.cut_short,
    )
    if len(some) == len(ops):
        return Part(original, failed.case, described)
    return Part(part_of(model, whole, some), case, described)


T = TypeVar("T")


def _without_limits(options: Options) -> Options:
    """Budgets and limits on accuracy are for the whole model, and say nothing about a part."""
    no_limits = dict.fromkeys([*BUDGETS, *ACCURACY_LIMITS])
    return options.updated({**no_limits, "min_sqnr": -math.inf})


def fewest(items: tuple[T, ...], holds: Callable[[tuple[T, ...]], bool]) -> tuple[T, ...]:
    """A short sublist of `items` of which `holds` is still true. No one item can be left out."""
    holds = cache(holds)
    # The ops at fault mostly lie close together, so cutting both ends off does most of the work.
    head = items[: bisect_left(range(len(items)), True, lo=1, key=lambda n: holds(items[:n]))]
    kept = head[-bisect_left(range(len(head)), True, lo=1, key=lambda n: holds(head[-n:])) :]
    size = len(kept) // 2
    while size:
        shorter = (kept[:start] + kept[start + size :] for start in range(0, len(kept), size))
        if found := next((each for each in shorter if each and holds(each)), None):
            kept = found
        else:
            size //= 2
    return kept


def part_of(model: ModelUnderTest, whole: GraphModule, ops: Sequence[Op]) -> ModelUnderTest:
    """A model of some of a program's ops. It takes what the others gave them in the whole."""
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
        state={},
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
