"""Find the layers at which an output loses the most, and say why they lose it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import Node

from ..findings import LayerLoss
from ..graphs.exported import is_dequantize, short_name
from ..graphs.run import Program, Run
from ..graphs.sources import place_of
from ..numerics.expected import measured_nodes
from ..numerics.quantization import Layer, Quantization, layers_of, quantize_behind
from ..numerics.sqnr import energy, error, sqnr
from ..options import DEFAULT_MIN_SQNR, POOR_SQNR
from .ranges import Span


class Unrounded:
    """Runs the quantized model on one sample, with only some of its activations rounded.

    The constants stay rounded throughout.
    """

    def __init__(self, program: Program, leaves: Sequence[Any], output: int) -> None:
        self.layers = layers_of(program)
        self._program = program
        self._leaves = leaves
        self._output = measured_nodes(program)[output]
        # With no activation rounded: the output, and the float value at each conversion.
        self.output, self.values = self._run(())
        self.own_sqnr = {
            layer: sqnr(self.values[node], layer.quantization.rounded(self.values[node]))
            for node, layer in self.layers.items()
        }

    def output_with(self, rounded: Collection[Layer]) -> Tensor:
        return self._run({layer.node for layer in rounded})[0]

    def _run(self, rounded: Collection[Node]) -> tuple[Tensor, dict[Node, Tensor]]:
        run = Run(self._program)
        values: dict[Node, Tensor] = {}
        for node in run.steps(self._leaves):
            source = quantize_behind(node)
            if node in self.layers:
                values[node] = run.env[self.layers[node].last_op].clone()
            elif source in self.layers and source not in rounded:
                run.env[node] = torch.empty_like(run.env[node]).copy_(values[source])
                values[node] = values[source]
            elif is_dequantize(node):
                values[node] = run.env[node]
            if node is self._output:
                output = run.env[node].clone()
        return output, values


_JOINS = ("cat", "concat", "concatenate", "stack")
# The ops whose result holds its operands side by side, or their sum, in one scale.
_COMBINES = (*_JOINS, "add", "sub", "rsub", "where", "maximum", "minimum")
# One operand or channel drowns another that is this many times smaller.
_LOPSIDED = 16

Kind = Literal["lopsided", "constant", "clipping", "coarse"]


@dataclass(frozen=True)
class Cause:
    kind: Kind
    text: str
    # The op that the user has to change.
    op: Node


def cause_of(layer: Layer, run: Unrounded) -> Cause | None:
    """Why rounding this activation loses much, as far as its values and its range tell."""
    values = run.values[layer.node]
    for each in _sharing_its_scale(layer, run):
        if cause := _lopsided(each, layer.quantization, run):
            return cause
    return _clipping(layer, values) or _coarse(layer, values) or _uneven(layer, values)


def _sharing_its_scale(layer: Layer, run: Unrounded) -> list[Layer]:
    """The layer itself, and those that read it or another layer that has its scale from it."""
    same, found = {layer.node}, [layer]
    for other in run.layers.values():
        if same.intersection(map(quantize_behind, other.main_op.all_input_nodes)):
            found.append(other)
            if other.quantization == layer.quantization:
                same.add(other.node)
    return found


def _lopsided(layer: Layer, quantization: Quantization, run: Unrounded) -> Cause | None:
    op = layer.main_op
    if short_name(op) not in _COMBINES:
        return None
    spans = {node: Span.of(run.values[node]) for node in op.all_input_nodes if node in run.values}
    operands = sorted((node for node in spans if spans[node].peak), key=lambda n: spans[n].peak)
    if len(operands) < 2:
        return None
    small, large = spans[operands[0]], spans[operands[-1]]
    whole = quantization.scale * quantization.steps
    if small.peak * _LOPSIDED > min(large.peak, whole) or large.peak * _LOPSIDED < whole:
        return None
    scale = f"{quantization.scale:.3g}"
    text = f"Its operands share one scale of {scale}. One spans {large}, another {small}. "
    if short_name(op) in _JOINS:
        text += "Return them as separate outputs, or bring them to the same range."
    elif (constant := _constant_behind(operands[-1], large.peak, run)) is not None:
        text = (
            f"A huge constant, {constant:.3g}, sets its scale to {scale}, and drowns the operand "
            f"that spans {small}. Use a constant that is only as large as it must be."
        )
    else:
        text += "Bring them to the same range."
    return Cause("lopsided", text, op)


def _constant_behind(operand: Node, peak: float, run: Unrounded) -> float | None:
    """A constant of about this size that the operand is, or is computed from."""
    source = quantize_behind(operand)
    if source not in run.layers:
        span = Span.of(run.values[operand])
        is_alike = is_dequantize(operand) and span.peak * 2 >= peak
        return max(span.low, span.high, key=abs) if is_alike else None
    for earlier in run.layers[source].main_op.all_input_nodes:
        if earlier in run.values and Span.of(run.values[earlier]).peak * 2 >= peak:
            return _constant_behind(earlier, peak, run)
    return None


def _clipping(layer: Layer, values: Tensor) -> Cause | None:
    quantization = layer.quantization
    covered = Span(*quantization.float_range)
    margin = 2 * quantization.scale
    clipped = values.clamp(covered.low - margin, covered.high + margin)
    rounded = quantization.rounded(values)
    if energy(error(values, clipped)) <= energy(error(values, rounded)) / 2:
        return None
    text = f"It clips: its values span {Span.of(values)}, and its quantized range is {covered}."
    return Cause("clipping", text, layer.main_op)


def _coarse(layer: Layer, values: Tensor) -> Cause | None:
    sizes = values[values != 0].abs()
    lost = float((sizes < layer.quantization.scale / 2).double().mean()) if sizes.numel() else 0
    if lost < 1 / 2:
        return None
    text = (
        f"{100 * lost:.0f} % of its values round to zero. Their median size is "
        f"{float(sizes.median()):.3g}, and its quantized range is "
        f"{Span(*layer.quantization.float_range)}."
    )
    return Cause("coarse", text, layer.main_op)


def _uneven(layer: Layer, values: Tensor) -> Cause | None:
    if values.ndim != 4 or not values.numel():
        return None
    peaks = values.abs().amax((0, 2, 3))
    small = int(((peaks > 0) & (peaks * _LOPSIDED < peaks.max())).sum())
    if not small:
        return None
    text = (
        f"Its channels share one scale of {layer.quantization.scale:.3g}. The largest reaches "
        f"{float(peaks.max()):.3g}, and {small} of {len(peaks)} stay below 1/{_LOPSIDED} of that. "
        "Bring the channels to like ranges, or train with quantization."
    )
    return Cause("lopsided", text, layer.main_op)


# What follows picks the layers to name. Those that share a scale round alike, so one is enough.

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
    """The layers that lose the most of their own values. This takes no further run."""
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
    """The layers whose rounding alone does the most harm to the selected part of the output."""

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
    """The most harmful layer, found by halving. Of two about equal ones, the earlier wins."""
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
