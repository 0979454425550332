"""Find a layer's value among the lowered program's activations.

Lowering renames tensors, fuses some away and moves transposes across ops, and its own records of
where a tensor came from are incomplete. So a tensor is known by its values, in any dim order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from ...runtime.calls import Array

# An arrangement is compared in full only if this many of its elements agree.
_PROBES = 256
_MOST_PERMUTED_DIMS = 5


class Activation:
    """One value of the lowered program, in each of the forms that the program gave it."""

    def __init__(self, forms: Sequence[Array]) -> None:
        self.kind = forms[0].dtype, forms[0].size
        self.outline = _outline(forms[0])
        self._forms = forms

    def arrangements(self, shape: Sequence[int]) -> Iterator[Array]:
        """Views whose elements, read in order, might be those of a tensor of this shape."""
        sizes = [size for size in shape if size != 1]
        low, high, _ = self.outline
        if low == high:
            yield self._forms[0]
            return
        for form in map(np.squeeze, self._forms):
            for order in _orders(form.ndim):
                yield form.transpose(order)
            for order in _orders(len(sizes)) if list(form.shape) != sizes else ():
                yield form.reshape([sizes[dim] for dim in order]).transpose(np.argsort(order))


@dataclass(frozen=True, eq=False)
class Match:
    activation: Activation
    # The activation's elements, in the shape of the expected value.
    values: Array
    mean_steps: float


def steps_between(one: Array, other: Array) -> Array:
    return np.abs(one.astype(np.int32) - other)  # type: ignore[no-any-return]


def matches(expected: Array, activations: Sequence[Activation], limit: float) -> list[Match]:
    """All arrangements that lie within the limit everywhere, the nearest first."""
    outline = _outline(expected)
    alike = [a for a in activations if np.abs(a.outline - outline).max() < limit + 1e-6]
    found: dict[tuple[Activation, bytes], Match] = {}
    for activation, view, probed in _probed(expected, alike):
        if probed.max() <= limit and (key := (activation, view.tobytes())) not in found:
            steps = steps_between(values := view.reshape(expected.shape), expected)
            if steps.max() <= limit:
                found[key] = Match(activation, values, float(steps.mean()))
    return sorted(found.values(), key=lambda match: match.mean_steps)


def nearest(expected: Array, activations: Sequence[Activation]) -> Match | None:
    best = min(_probed(expected, activations), key=lambda each: each[2].mean(), default=None)
    if best is None:
        return None
    values = best[1].reshape(expected.shape)
    return Match(best[0], values, float(steps_between(values, expected).mean()))


def _probed(
    expected: Array, activations: Sequence[Activation]
) -> Iterator[tuple[Activation, Array, Array]]:
    """Each arrangement of the right size and type, and how far off some of its elements are."""
    positions = np.arange(expected.size)
    if expected.size > _PROBES:
        positions = np.random.default_rng(0).integers(expected.size, size=_PROBES)
    wanted = expected.flat[positions]
    for activation in activations:
        if activation.kind == (expected.dtype, expected.size):
            for view in activation.arrangements(expected.shape):
                yield activation, view, steps_between(view.flat[positions], wanted)


def _orders(rank: int) -> Iterator[tuple[int, ...]]:
    fixed = tuple(range(max(0, rank - _MOST_PERMUTED_DIMS)))
    return (fixed + order for order in permutations(range(len(fixed), rank)))


def _outline(values: Array) -> Array:
    """Figures that no dim order changes, and that differ by no more than the elements do."""
    return np.array([values.min(), values.max(), values.mean()])
