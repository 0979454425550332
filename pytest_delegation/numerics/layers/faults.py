"""Tell a layer that is computed wrongly from one that lowering has fused away.

Neither is found among the activations. But a wrong layer leaves a tensor that belongs to no other,
and the layers after it were computed from that tensor.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...graphs.exported import downstream
from ..calls import Array
from ..programs import Program
from .activations import Match, matches, nearest, steps_between
from .walk import Key, Seen, Visit, Walk

# A layer with fewer can agree by chance.
_ENOUGH_ELEMENTS = 16


class Fault(NamedTuple):
    visit: Visit
    walk: Walk
    tolerated_from: float


def find_faults(program: Program, calls: list[Seen]) -> tuple[list[Fault], Walk]:
    """The first fault under ever wider tolerances, and the walk once all are tolerated."""
    walk, tolerance, faults = Walk(program, calls, {}), 0.0, list[Fault]()
    while True:
        visit, match = _first_fault(walk, tolerance)
        if visit is None:
            return faults, walk
        if visit.is_beyond(tolerance):
            tolerance = float(visit.steps.max())
            faults.append(Fault(_skipped_layer_before(visit, walk) or visit, walk, tolerance))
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
    return all(visit.expected.size < _ENOUGH_ELEMENTS for visit in agreeing)


def _explains_what_follows(suspect: Visit, match: Match, walk: Walk) -> bool:
    _, without, with_it = _effect(suspect, _found_values(walk), walk)
    if with_it < without / 2 or (with_it <= without and _resembles(match, suspect.expected)):
        return True
    # One more is the suspect itself.
    return walk.again_with(suspect.key, match).found_count > walk.found_count + 1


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
    """Whether it is much closer than any constant."""
    return match.mean_steps < float(np.abs(expected - np.median(expected)).mean()) / 2
