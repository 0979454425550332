"""How much the rounding of each tensor alone harms an output, and which layers do the most."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor
from torch.fx import Node

from ...core.findings import LayerLoss
from ...core.options import DEFAULT_MIN_SQNR
from ...execute.compare import decibels, energy, error, sqnr
from ...execute.graphs.exported import upstream
from ...execute.graphs.quantization import Layer, sharing_a_scale
from ...execute.graphs.sources import place_of
from .causes import Kind, cause_of
from .unrounded import Constant, Source, Unrounded

# A run takes about as long as its model has weights and activations. All runs together get this.
_MOST_ELEMENTS = 500_000_000
_LEAST_RUNS, _MOST_RUNS = 16, 400
# Where there are too many tensors, they are tried in this many groups, and the worst few stay.
_GROUPS, _GROUPS_KEPT = 12, 4


class Sensitivity:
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
        sources = [known[n] for n in run.graph.fx.nodes if n in known and n in needed]
        elements = len(self._runs) * sum(value.numel() for value in run.values.values())
        most = min(_MOST_RUNS, max(_LEAST_RUNS, _MOST_ELEMENTS // (elements or 1)))
        while len(sources) > most:
            size = math.ceil(len(sources) / _GROUPS)
            groups = [sources[start : start + size] for start in range(0, len(sources), size)]
            worst = sorted(groups, key=self.sqnr)[:_GROUPS_KEPT]
            sources = [source for group in groups if group in worst for source in group]
        return {source: self.sqnr([source]) for source in sources}


# Name the layers whose rounding harms an output the most.


_MOST_LAYERS = 3
# A layer that leaves this much more than the worst one is not worth a mention.
_FAR_BETTER_DB = 15.0
_ALIKE_DB = 3.0


@dataclass(frozen=True)
class Culprit:
    loss: LayerLoss
    kind: Kind | None


def most_harmful(harms: Mapping[Source, float], run: Unrounded, root: Path) -> list[Culprit]:
    # Of several tensors that each ruin the output, the earliest is the likeliest cause.
    left = sorted(harms, key=lambda source: max(harms[source], DEFAULT_MIN_SQNR))
    # Layers that share a scale round alike, so the first that does the harm is enough.
    shared = {layer: group for group in sharing_a_scale(run.layers) for layer in group}
    culprits: dict[object, Culprit] = {}
    named: list[Source] = []
    for source in left:
        is_minor = harms[source] > max(harms[left[0]], DEFAULT_MIN_SQNR) + _FAR_BETTER_DB
        if is_minor or len(culprits) == _MOST_LAYERS:
            break
        if source in named:
            continue
        if isinstance(source, Layer):
            named += shared[source]
            alike = harms[source] + _ALIKE_DB
            source = next(each for each in harms if each in shared[source] and harms[each] <= alike)
        cause = cause_of(source, run)
        loss = LayerLoss(
            **vars(place_of(cause.op if cause else source.main_op, root)),
            sqnr_db=_own_sqnr(source, run),
            output_sqnr_db=harms[source],
            cause=cause.text if cause else None,
        )
        culprits.setdefault((loss.op, loss.layer_key), Culprit(loss, cause.kind if cause else None))
    return list(culprits.values())


def every_layer(harms: Mapping[Source, float], run: Unrounded, root: Path) -> tuple[LayerLoss, ...]:
    """For each module and source line: its least exact activation, and its greatest harm."""
    losses: dict[object, LayerLoss] = {}
    for layer in run.layers.values():
        loss = LayerLoss(**vars(place_of(layer.main_op, root)), sqnr_db=_own_sqnr(layer, run))
        if loss.layer_key not in losses or loss.sqnr_db < losses[loss.layer_key].sqnr_db:
            losses[loss.layer_key] = loss
    for source in sorted(harms, key=harms.__getitem__, reverse=True):
        if (key := place_of(source.main_op, root).layer_key) in losses:
            losses[key] = replace(losses[key], output_sqnr_db=harms[source])
    return tuple(losses.values())


def _own_sqnr(source: Source, run: Unrounded) -> float:
    if isinstance(source, Constant):
        return sqnr(source.exact, source.rounded)
    values = run.values[source.node]
    return sqnr(values, source.quantization.rounded(values))
