"""Name the layers whose rounding harms an output the most."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ..findings import LayerLoss
from ..graphs.sources import place_of
from ..numerics.quantization import Layer, sharing_a_scale
from ..numerics.sqnr import sqnr
from ..options import DEFAULT_MIN_SQNR
from .causes import Kind, cause_of
from .unrounded import Constant, Source, Unrounded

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
