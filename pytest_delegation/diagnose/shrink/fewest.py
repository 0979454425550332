"""Search for a short sublist that keeps a property, in few tries."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import TypeVar

T = TypeVar("T")


def fewest(items: tuple[T, ...], holds: Callable[[tuple[T, ...]], bool]) -> tuple[T, ...]:
    """`holds` is true of `items`, and of the result. It is not once any one item is left out."""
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
