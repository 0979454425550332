"""Keep deeply recursive code off a slow path of CPython's frame allocator.

CPython keeps frames in 16 KiB chunks, and maps and unmaps one whenever a call crosses the end of a
chunk. Tracing does that all the time, and can lose a third of its speed to page faults.
"""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def with_room_on_the_stack(function: Callable[[], T]) -> T:
    return function()


# A frame that claims 1 MiB gets a chunk of 2 MiB, and all the frames after it fit in the rest.
with_room_on_the_stack.__code__ = with_room_on_the_stack.__code__.replace(co_stacksize=2**17)
