"""How often Python looks for garbage, changed for a while and then put back."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collecting_after(allocations: int) -> Iterator[None]:
    """With 0, the collector never starts by itself."""
    before = gc.get_threshold()
    gc.set_threshold(allocations)
    try:
        yield
    finally:
        gc.set_threshold(*before)
