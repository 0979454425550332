"""Find the layers at which an output loses the most.

Layers that share a scale round alike, so only one of them is listed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from torch.fx import Node

from ...graphs.sources import place_of
from ...records.policy import DEFAULT_MIN_SQNR, POOR_SQNR
from ...records.result import LayerLoss
from ..layer import Layer
from ..sqnr import sqnr
from .causes import Kind, cause_of
from .unrounded import Unrounded

_MOST_LAYERS = 3
# Beside a ruinous layer, one that keeps this much is not worth a mention.
_HARMLESS_DB = 20.0
_ABOUT_EQUAL_DB = 3.0


@dataclass(frozen=True)
class Culprit:
    loss: LayerLoss
    kind: Kind | None


def every_layer(run: Unrounded, root: Path) -> tuple[LayerLoss, ...]:
    """What each module and source line loses of its own values."""
    losses: dict[object, LayerLoss] = {}
    for layer in run.layers.values():
        loss = LayerLoss(**vars(place_of(layer.main_op, root)), sqnr_db=run.own_sqnr[layer])
        if loss.layer_key not in losses or loss.sqnr_db < losses[loss.layer_key].sqnr_db:
            losses[loss.layer_key] = loss
    return tuple(losses.values())


def least_exact(
    run: Unrounded, output: Node, constants: Sequence[LayerLoss], root: Path
) -> list[Culprit]:
    """By what each loses of its own values, which takes no further run of the model."""
    layers = sorted(_leading_to(output, run), key=run.own_sqnr.__getitem__)
    by_scale: dict[object, Layer] = {}
    for layer in layers:
        by_scale.setdefault(layer.quantization, layer)
    shortlist = list(by_scale.values())[: 3 * _MOST_LAYERS]
    culprits = [_culprit(layer, None, run, root) for layer in shortlist]
    culprits += [Culprit(loss, "constant") for loss in constants[:_MOST_LAYERS]]
    return _distinct(sorted(culprits, key=lambda culprit: culprit.loss.sqnr_db))


def most_harmful(
    run: Unrounded,
    output: Node,
    exact: Tensor,
    select: Callable[[Tensor], Tensor],
    constants: Sequence[LayerLoss],
    root: Path,
) -> list[Culprit]:
    """By what rounding each one alone does to the selected part of the output."""

    def harm(layers: Sequence[Layer]) -> float:
        return sqnr(select(run.output), select(run.output_with(layers)))

    coarse = [Culprit(loss, "constant") for loss in constants if loss.sqnr_db < _HARMLESS_DB]
    if coarse and sqnr(select(exact), select(run.output)) < POOR_SQNR:
        # The output is lost before any activation is rounded.
        return _distinct(coarse)
    culprits: list[Culprit] = []
    left = _leading_to(output, run)
    while left and len(culprits) < _MOST_LAYERS:
        layer = _worst_of(left, harm)
        figure = harm([layer])
        if culprits and figure >= _HARMLESS_DB:
            break
        culprits.append(_culprit(layer, figure, run, root))
        left = [other for other in left if other.quantization != layer.quantization]
    lost = [culprit for culprit in coarse if culprit.loss.sqnr_db < DEFAULT_MIN_SQNR]
    return _distinct(culprits[:1] + lost[:1] + culprits[1:])


def _worst_of(layers: list[Layer], harm: Callable[[Sequence[Layer]], float]) -> Layer:
    """Found by halving. Of two that do about the same harm, the earlier is the cause."""
    while len(layers) > 1:
        early, late = layers[: len(layers) // 2], layers[len(layers) // 2 :]
        layers = early if harm(early) <= max(harm(late), 0) + _ABOUT_EQUAL_DB else late
    return layers[0]


def _leading_to(output: Node, run: Unrounded) -> list[Layer]:
    needed = {output}
    for node in reversed(output.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [layer for node, layer in run.layers.items() if node in needed]


def _culprit(layer: Layer, harm: float | None, run: Unrounded, root: Path) -> Culprit:
    cause = cause_of(layer, run)
    loss = LayerLoss(
        **vars(place_of(cause.op if cause else layer.main_op, root)),
        sqnr_db=run.own_sqnr[layer],
        output_sqnr_db=harm,
        cause=cause.text if cause else None,
    )
    return Culprit(loss, cause.kind if cause else None)


def _distinct(culprits: list[Culprit]) -> list[Culprit]:
    first: dict[object, Culprit] = {}
    for culprit in culprits:
        first.setdefault((culprit.loss.op, culprit.loss.module, culprit.loss.source), culprit)
    return list(first.values())[:_MOST_LAYERS]
