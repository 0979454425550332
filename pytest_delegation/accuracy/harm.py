"""How much the rounding of each tensor alone harms an output."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.fx import Node

from ..graphs.exported import upstream
from ..numerics.sqnr import decibels, energy, error
from .unrounded import Source, Unrounded

# A run takes about as long as its model has weights and activations. All runs together get this.
_MOST_ELEMENTS = 500_000_000
_LEAST_RUNS, _MOST_RUNS = 16, 400
# Where there are too many tensors, they are tried in this many groups, and the worst few stay.
_GROUPS, _GROUPS_KEPT = 12, 4


class Harm:
    """`runs` are of one program and output, each on another sample."""

    def __init__(self, runs: Sequence[Unrounded], select: Callable[[Tensor], Tensor]) -> None:
        self._runs, self._select = runs, select
        self._signal = sum(energy(select(run.output)) for run in runs)

    def noise(self, rounded: Sequence[Source]) -> float:
        """The energy of the output's error, if only these are rounded."""
        pairs = ((run.output, run.output_with(rounded)) for run in self._runs)
        return sum(
            energy(error(self._select(exact), self._select(lossy))) for exact, lossy in pairs
        )

    def sqnr(self, rounded: Sequence[Source]) -> float:
        return round(decibels(self._signal, self.noise(rounded)), 1) + 0.0

    def of_each(self) -> dict[Source, float]:
        """The output's SQNR for each tensor, in the order of the graph. See `_GROUPS`."""
        run = self._runs[0]
        known: dict[Node, Source] = {**run.layers, **run.constants}
        needed = upstream(run.output_node)
        sources = [known[n] for n in run.program.graph.nodes if n in known and n in needed]
        elements = len(self._runs) * sum(value.numel() for value in run.values.values())
        most = min(_MOST_RUNS, max(_LEAST_RUNS, _MOST_ELEMENTS // (elements or 1)))
        while len(sources) > most:
            size = math.ceil(len(sources) / _GROUPS)
            groups = [sources[start : start + size] for start in range(0, len(sources), size)]
            worst = sorted(groups, key=self.sqnr)[:_GROUPS_KEPT]
            sources = [source for group in groups if group in worst for source in group]
        return {source: self.sqnr([source]) for source in sources}
