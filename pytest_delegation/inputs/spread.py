"""Pick a few samples from all over a data set, which is often sorted by class."""

from collections.abc import Iterable, Iterator

from .example import Inputs


def spread(samples: Iterable[Inputs], most: int) -> Iterator[tuple[int, Inputs]]:
    """Evenly spaced samples with their numbers, the first included. `samples` is read twice."""
    total = sum(1 for _ in samples)
    chosen = {total * step // most for step in range(most)}
    return ((number, sample) for number, sample in enumerate(samples) if number in chosen)
