"""Cut a failing model down to the fewest ops that fail alike."""

import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node

from ..build.case import Case
from ..core.options import ACCURACY_LIMITS, BUDGETS
from ..core.result import Shrunk
from ..execute.graphs.exported import traced_shape, upstream
from ..execute.graphs.sources import frame_of, place_of
from ..execute.layouts import exact_copy
from ..model.example import Inputs
from ..model.model import Model, private_copy
from ..upstream.blame import call_out
from .failure import FailedCase
from .ops import Op, aten_ops_of, computes, stored_value
from .search import Search, TrialBudget

# A user who asks for shrinking waits for it, so it has a budget apart from that of the fixes.
SHRINK_BUDGET = TrialBudget(trials=60, seconds=900)
_WINDOW, _OVERLAP = 24, 6


@dataclass(frozen=True)
class Part:
    model: Model
    case: Case
    described: Shrunk


@dataclass(frozen=True)
class Kept:
    # The positions of the kept ops among those of the whole program.
    positions: tuple[int, ...]
    layout: str
    cut_short: bool


def smallest_part(failed: FailedCase, budget: TrialBudget) -> Part | None:
    """The fewest ops that fail alike, or None if the fault is the whole model's, as a budget is."""
    if (
        not failed.result.is_broken
        or failed.result.mismatched_state
        or failed.result.unshared_buffers
    ):
        return None
    original, failed = failed.model.with_only(failed.method), failed.at_one_size()
    whole = failed.module()
    if not (ops := tuple(aten_ops_of(whole.graph))):
        return None
    model = failed.model.with_only(failed.method).in_layout(failed.case.layout)
    case, search = case_for_parts(failed.case), Search(failed.result, failed.trial, budget)

    def fails(some: tuple[Op, ...]) -> bool:
        if search.cut_short:
            return False
        result = search.trial(part_of(model, whole, some), case, f"{len(some)} of the ops")
        return result is not None and result.fails_like(failed.result)

    def shrink() -> Kept:
        # To halve a large model would lower most of it several times.
        windows = _windows(ops) if failed.is_large else ()
        positions = tuple(map(ops.index, fewest(next(filter(fails, windows), ops), fails)))
        return Kept(positions, failed.case.layout, search.cut_short)

    def ops_at(kept: Kept) -> tuple[Op, ...]:
        return tuple(op for position, op in enumerate(ops) if position in kept.positions) or ops

    kept = failed.remembered(Kept, shrink)
    # What was found in another layout is only a guess for this one.
    if kept.layout != failed.case.layout and not fails(ops_at(kept)):
        kept = shrink()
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


def case_for_parts(case: Case) -> Case:
    """Budgets and limits on accuracy are for the whole model, and say nothing about a part."""
    no_limits = dict.fromkeys([*BUDGETS, *ACCURACY_LIMITS])
    options = case.options.updated({**no_limits, "min_sqnr": -math.inf, "minimize": None})
    # The part's inputs have the strides that they had inside the whole.
    return replace(case, layout="given", options=options)


def _windows(ops: tuple[Op, ...]) -> Iterator[tuple[Op, ...]]:
    """Overlapping runs of ops, less those that hold nothing new, as a model's later blocks do."""
    seen: set[object] = set()
    for start in range(0, len(ops), _WINDOW - _OVERLAP):
        window = ops[start : start + _WINDOW]
        if not seen >= (kinds := {_kind_of(op) for op in window}):
            seen |= kinds
            yield window


def _kind_of(op: Op) -> object:
    nodes = (op.result, *op.result.all_input_nodes)
    return op.name, frame_of(op.result), *(traced_shape(n.meta.get("val")) for n in nodes)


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


def part_of(model: Model, whole: GraphModule, ops: Sequence[Op]) -> Model:
    """A model of some of a program's ops. It takes what the others gave them in the whole."""
    kept = {node for op in ops for node in op.nodes if computes(node) or _is_used_pick(node)}
    outside = {source for node in kept for source in node.all_input_nodes} - kept
    stored = upstream(*(node for node in outside if stored_value(node) is not None))
    inputs = sorted(outside - stored)
    graph = Graph()
    copies = {node: graph.placeholder(f"input_{n}") for n, node in enumerate(inputs)}
    for node, placeholder in copies.items():
        placeholder.meta["val"] = node.meta.get("val")
    for node in sorted(kept | stored):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in sorted(kept) if kept.isdisjoint(node.users)))
    (method,) = model.methods.values()
    samples = method.compared_samples().values()
    example, *others = (values_at(whole, sample, inputs) for sample in samples)
    part = replace(
        method,
        module=GraphModule(whole, graph).eval(),
        example=example,
        calibration=None if method.calibration is None else others or None,
        evaluation=None if method.calibration is not None else others or None,
        filler_rows=0,
        dynamic_dims=(),
        state={},
        inputs_are_a_tuple=method.inputs_are_a_tuple or len(inputs) != 1,
    )
    return replace(model.with_method(part), metric=None)


def _is_used_pick(node: Node) -> bool:
    return node.target is operator.getitem and bool(node.users)


def values_at(whole: GraphModule, sample: Inputs, nodes: Sequence[Node]) -> Inputs:
    """What the nodes hold when the graph runs on the sample."""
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
