"""Pieces of text that several paragraphs of a failure share."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby


def ranges(numbers: Sequence[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(parts if len(parts) <= 10 else [*parts[:10], f"... ({len(numbers)} in all)"])


def counted(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun}{'s' * (count != 1)}"


def tallied(counts: Mapping[str, int]) -> str:
    """`3 passed, 1 failed`, without what there is none of."""
    return ", ".join(f"{count} {name}" for name, count in counts.items() if count)


def indented(lines: Iterable[str | None]) -> list[str]:
    return [f"    {line}" for line in lines if line]


def at_most(lines: Sequence[str], most: int) -> list[str]:
    hidden = len(lines) - most
    return [*lines[:most], f"and {hidden} more"] if hidden > 0 else list(lines)
