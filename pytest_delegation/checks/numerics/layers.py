"""Tell a layer that is computed wrongly from one that lowering has fused away.

Neither is found among the activations. But a wrong layer leaves a tensor that belongs to no other,
and the layers after it were computed from that tensor.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from ...build.reference import Sample
from ...core.findings import CoarseTable, Divergence, LayerFault, MeasuredLayers
from ...execute.compare import Tolerance, agree, sqnr
from ...execute.graphs.exported import downstream
from ...execute.graphs.quantization import Quantization, layers_of, quantize_behind
from ...execute.graphs.runnable import RunnableGraph
from ...execute.graphs.sources import place_of
from ...execute.runner import Array, Trace
from ..verdict import distances_of
from .walk import (
    ENOUGH_ELEMENTS,
    Activation,
    Key,
    Match,
    Seen,
    Visit,
    Walk,
    matches,
    nearest,
    steps_between,
)

# This many steps of a 16-bit tensor are one step of an 8-bit tensor.
_COARSE_STEPS = 256
# Two float outputs that come from the same integers.
_SAME = Tolerance(absolute=1e-8, relative=1e-5)


class _WrongVisit(NamedTuple):
    visit: Visit
    walk: Walk
    tolerated_from: float


def find_faults(graph: RunnableGraph, calls: list[Seen]) -> tuple[list[_WrongVisit], Walk]:
    """The first fault under ever wider tolerances, and the walk once all are tolerated."""
    walk, tolerance, faults = Walk(graph, calls, {}), 0.0, list[_WrongVisit]()
    while True:
        visit, match = _first_fault(walk, tolerance)
        if visit is None:
            return faults, walk
        if visit.is_beyond(tolerance):
            tolerance = float(visit.steps.max())
            faults.append(_WrongVisit(_skipped_layer_before(visit, walk) or visit, walk, tolerance))
        if match is not None:
            walk = walk.again_with(visit.key, match)


def _first_fault(walk: Walk, tolerance: float) -> tuple[Visit | None, Match | None]:
    for visit in walk.visits:
        if visit.is_beyond(tolerance):
            return visit, None
        if visit.actual is None:
            match = nearest(visit.expected, walk.activations(visit.call, with_a_layer=False))
            if match is None or not (suspect := replace(visit, actual=match.values)).is_beyond():
                continue
            if _never_recovers(visit, walk) or _explains_what_follows(suspect, match, walk):
                return suspect, match
    return None, None


def _never_recovers(missing: Visit, walk: Walk) -> bool:
    """After a layer that is only fused away, a later one is found again, if only the last."""
    reached = downstream(missing.layer.node)
    later = [v for v in walk.visits if v.call == missing.call and v.layer.node in reached]
    last = later[-1]
    if last.limit is None or (last.actual is not None and not last.is_beyond()):
        return False
    activations = walk.calls[last.call].activations
    if last.actual is None and matches(last.expected, activations, last.limit):
        return False
    agreeing = (visit for visit in later if visit.actual is not None and not visit.is_beyond())
    return all(visit.expected.size < ENOUGH_ELEMENTS for visit in agreeing)


def _explains_what_follows(suspect: Visit, match: Match, walk: Walk) -> bool:
    # Each question below runs the model again, and a large model has dozens of fused layers.
    next_ones_agree = all(
        visit.actual is not None and visit.is_tight for visit in _readers_of(suspect, walk)
    )
    resembles = _resembles(match, suspect.expected)
    if next_ones_agree and not resembles:
        return False
    _, without, with_it = _effect(suspect, _found_values(walk), walk)
    if with_it < without / 2 or (with_it <= without and resembles):
        return True
    # The suspect itself is one more found layer, so it takes two more to confirm it.
    return (
        not next_ones_agree
        and walk.again_with(suspect.key, match).found_count > walk.found_count + 1
    )


def _readers_of(visit: Visit, walk: Walk) -> list[Visit]:
    """The layers that read this one, with no other layer in between."""
    visits = {each.layer.node: each for each in walk.visits if each.call == visit.call}
    reached = list(visit.layer.node.users)
    # The list grows while it is read.
    for node in reached:
        if node not in visits:
            reached += [user for user in node.users if user not in reached]
    return [visits[node] for node in reached if node in visits]


def _skipped_layer_before(fault: Visit, walk: Walk) -> Visit | None:
    """A layer that the program leaves out has no tensor, so its effect shows in the next."""
    assert fault.actual is not None
    found = _found_values(walk) | {fault.key: fault.actual}
    for visit in walk.visits[: [v.key for v in walk.visits].index(fault.key)]:
        if visit.actual is None:
            match = nearest(visit.expected, walk.activations(visit.call, with_a_layer=True))
            if match and (suspect := replace(visit, actual=match.values)).is_beyond():
                changed, without, with_it = _effect(suspect, found, walk)
                if fault.key in changed and with_it < without / 2:
                    return suspect
    return None


def _found_values(walk: Walk) -> dict[Key, Array]:
    return {visit.key: visit.actual for visit in walk.visits if visit.actual is not None}


def _effect(
    suspect: Visit, found: Mapping[Key, Array], walk: Walk
) -> tuple[set[Key], float, float]:
    """The later layers that the suspect's value changes, and their error without and with it."""
    assert suspect.actual is not None
    expected = {visit.key: visit.expected for visit in walk.visits}
    without = {key: float(steps_between(found[key], expected[key]).mean()) for key in found}
    with_it = walk.replay({**found, suspect.key: suspect.actual})
    changed = {key for key in found if with_it[key] != without[key]}
    return changed, sum(without[key] for key in changed), sum(with_it[key] for key in changed)


def _resembles(match: Match, expected: Array) -> bool:
    """Whether the match is much closer than any constant."""
    return match.mean_steps < float(np.abs(expected - np.median(expected)).mean()) / 2


# What the comparison of layers found over all samples.


class Observed(NamedTuple):
    """One call of the lowered program. Its outputs are dequantized where the model's are."""

    sample: Sample
    outputs: list[Any]
    trace: Trace


def compare_layers(
    graph: RunnableGraph, calls: list[Observed], root: Path
) -> tuple[MeasuredLayers, dict[LayerFault, Array]]:
    """The second result has the values that each layer at fault should hold."""
    total = sum(not layer.is_input for layer in layers_of(graph).values())
    if not total or any(call.trace.activations is None for call in calls):
        return MeasuredLayers(total), {}
    counts, covered, faults, tables = [], [], [], []
    expected_at: dict[LayerFault, Array] = {}
    for sequence in [calls] if graph.state else [[call] for call in calls]:
        found, walk = find_faults(graph, [_seen(graph, call) for call in sequence])
        described = {
            _described(fault, sequence[fault.visit.call].sample.name, root): fault.visit.expected
            for fault in found
        }
        faults.append(tuple(described))
        expected_at |= described
        is_tight = not found and all(visit.is_tight for visit in walk.visits)
        for number, call in enumerate(sequence):
            counts.append(sum(_was_compared(v) for v in walk.visits if v.call == number))
            if is_tight and all(
                agree(expected, actual, _SAME)
                for expected, actual in zip(walk.outputs[number], call.outputs, strict=False)
                if isinstance(expected, Tensor)
            ):
                covered.append(call.sample.name)
            tables += _coarse_table(walk, number, call, root)
    measured = MeasuredLayers(total, min(counts), tuple(faults), tuple(covered), tuple(tables))
    return measured, expected_at


def _coarse_table(walk: Walk, number: int, call: Observed, root: Path) -> list[CoarseTable]:
    """The call's worst, if any. PyTorch computes such a function exactly, so it hides this loss."""
    tables = (v for v in walk.visits if v.call == number and v.own_limit > _COARSE_STEPS)
    worst = max(tables, key=lambda visit: visit.steps.max(), default=None)
    if worst is None or worst.steps.max() <= _COARSE_STEPS:
        return []
    fault = _WrongVisit(replace(worst, limit=_COARSE_STEPS), walk, 0)
    divergence = replace(_described(fault, call.sample.name, root).divergence, is_coarse_table=True)
    figures = (sqnr(each.values, call.outputs[n]) for n, each in call.sample.expected.items())
    return [CoarseTable(divergence, min(figures, default=0))]


def _seen(graph: RunnableGraph, call: Observed) -> Seen:
    returned: dict[Node, Array] = {}
    for node, value in zip(graph.outputs, call.outputs, strict=True):
        if (source := quantize_behind(node)) and (quantization := Quantization.of(node)):
            returned[source] = quantization.quantize(value.float()).numpy()
    activations = [Activation(forms) for forms in call.trace.activations or () if forms[0].size]
    return Seen(call.sample.leaves, activations, returned)


def _was_compared(visit: Visit) -> bool:
    return visit.actual is not None and visit.limit is not None


def _described(fault: _WrongVisit, sample: str, root: Path) -> LayerFault:
    visit, visits = fault.visit, fault.walk.visits
    position = [each.key for each in visits].index(visit.key)
    limit, distances = float(visit.limit or 0), distances_of(torch.tensor(visit.steps))
    divergence = Divergence(
        **vars(place_of(_op_at_fault(visit), root)),
        sample=sample,
        max_steps=float(visit.steps.max()),
        limit_steps=limit,
        elements=visit.steps.size,
        elements_off=distances.elements_beyond(limit),
        channels_off=distances.channels_beyond(limit),
        layers_before=sum(_was_compared(v) for v in visits[:position] if v.call == visit.call),
    )
    return LayerFault(fault.tolerated_from, position, divergence, distances)


def _op_at_fault(fault: Visit) -> Node:
    """A fused activation is at fault if applying it to the program's value mends that."""
    layer, quantization = fault.layer, fault.layer.quantization
    if layer.has_fused_activation:
        applied = layer.apply_last_op(quantization.dequantize(torch.tensor(fault.actual)))
        steps = steps_between(quantization.quantize(applied).numpy(), fault.expected)
        if steps.max() <= (fault.limit or 0):
            return layer.last_op
    return layer.main_op
