"""The order in which the methods of one program are called."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import TypeVar

Sample = TypeVar("Sample")


def in_turn(samples: Mapping[str, Iterable[Sample]]) -> Iterator[tuple[str, Sample]]:
    """Each method's samples in their order, spread evenly among those of the others.

    So with 2 samples for `encode` and 20 for `decode`, ten decodes follow each encode.
    The samples of several methods are read twice.
    """

    def timed(method: str) -> Iterator[tuple[Fraction, str, Sample]]:
        count = sum(1 for _ in samples[method]) if len(samples) > 1 else 1
        return ((Fraction(n, count), method, each) for n, each in enumerate(samples[method]))

    # Among equals, `merge` keeps the order of the methods.
    merged = heapq.merge(*map(timed, samples), key=lambda call: call[0])
    return ((method, sample) for _, method, sample in merged)
