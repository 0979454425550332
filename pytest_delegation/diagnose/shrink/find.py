"""Shrink one failure."""

import math
from dataclasses import dataclass, replace

from ...engine.case import Case
from ...engine.model import ModelUnderTest
from ...graphs.sources import place_of
from ...records.faults import is_broken
from ...records.policy import Policy
from ...records.result import Shrunk
from ..alike import fails_alike
from ..ops import Op, aten_ops_of
from ..subject import Subject
from ..trials import Trials
from .fewest import fewest
from .parts import part_of

MOST_TRIALS = 60
# No trial begins later than this after the first.
SECONDS = 900


@dataclass(frozen=True)
class Part:
    model: ModelUnderTest
    case: Case
    policy: Policy
    described: Shrunk


@dataclass(frozen=True)
class Kept:
    # In the order of the whole program's ops.
    positions: tuple[int, ...]
    layout: str
    cut_short: bool


def smallest_part(subject: Subject) -> Part | None:
    """None for a failure that is one of the whole model, such as a missed budget."""
    if not is_broken(subject.failure):
        return None
    original, subject = subject.model, subject.at_one_size()
    whole = subject.module()
    if not (ops := tuple(aten_ops_of(whole.graph))):
        return None
    model = subject.model.in_layout(subject.case.layout)
    # The part's inputs have the strides that they had inside the whole.
    case = replace(subject.case, layout="given", accuracy_limits=())
    policy = Policy(allow=subject.policy.allow, accuracy_limits={"min_sqnr": -math.inf})

    trials = Trials(policy, subject.resources, most=MOST_TRIALS, seconds=SECONDS)

    def fails(some: tuple[Op, ...]) -> bool:
        result = None if trials.cut_short else trials.check(part_of(model, whole, some), case)
        return result is not None and fails_alike(subject.failure, result)

    def search() -> Kept:
        positions = tuple(map(ops.index, fewest(ops, fails)))
        return Kept(positions, subject.case.layout, trials.cut_short)

    def ops_at(kept: Kept) -> tuple[Op, ...]:
        return tuple(op for position, op in enumerate(ops) if position in kept.positions) or ops

    kept = subject.remembered(Kept, search)
    # What was found in another layout is only a guess for this one.
    if kept.layout != subject.case.layout and not fails(ops_at(kept)):
        kept = search()
    some = ops_at(kept)
    places = tuple(place_of(op.result, subject.resources.root) for op in some)
    described = Shrunk(
        ops=tuple(place.op for place in places),
        source=next((place.source for place in places if place.source), None),
        places=places,
        ops_before=len(ops),
        cut_short=kept.cut_short,
    )
    if len(some) == len(ops):
        return Part(original, subject.case, subject.policy, described)
    return Part(part_of(model, whole, some), case, policy, described)
