"""Why quantization loses much: in one tensor, or through the range of the calibration data."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.fx import Node

from ...core.options import POOR_SQNR
from ...core.warning_codes import CaseWarning, WarningCode
from ...execute.compare import energy, error
from ...execute.graphs.exported import is_dequantize, short_name
from ...execute.graphs.quantization import Layer, Quantization, Span, quantize_behind
from ...model.example import Inputs
from ...model.model import JudgedData
from .unrounded import Constant, Source, Unrounded

_JOINS = ("cat", "concat", "concatenate", "stack")
# The ops whose result holds its operands side by side, or their sum, in one scale.
_COMBINES = (*_JOINS, "add", "sub", "rsub", "where", "maximum", "minimum")
# One operand or channel drowns another that is this many times smaller.
_LOPSIDED = 16
# A scale that is at its floor matters if the values fill less than this share of its range.
_MOSTLY_UNUSED = 1 / 4
_STEEP = ("log", "log2", "log10", "reciprocal", "rsqrt", "sqrt")
# The ops that keep the operand of a steep function away from zero.
_SHIFTS = ("add", "clamp", "clamp_min", "abs")
_FEW_STEPS, _MANY = 4, 0.05

Kind = Literal["lopsided", "constant", "floor", "steep", "clipping", "coarse"]


@dataclass(frozen=True)
class LossCause:
    kind: Kind
    text: str
    # The op that the user has to change.
    op: Node


def cause_of(source: Source, run: Unrounded) -> LossCause | None:
    if isinstance(source, Constant):
        return LossCause("constant", _of_constant(source, run), source.main_op)
    layer, values = source, run.values[source.node]
    if text := _floor(layer.quantization.scale, layer.quantization.steps, values, run):
        return LossCause("floor", text, layer.main_op)
    if cause := _magnified(layer, run):
        return cause
    for each in _sharing_its_scale(layer, run):
        if cause := _lopsided(each, layer.quantization, run):
            return cause
    return _clipping(layer, values) or _coarse(layer, values) or _uneven(layer, values)


def _floor(scale: float, steps: int, values: Tensor, run: Unrounded) -> str | None:
    span = Span.of(values)
    if scale not in run.originals.floors or not 0 < 2 * span.peak < _MOSTLY_UNUSED * scale * steps:
        return None
    return (
        f"Its scale cannot go below {scale:.3g}, the quantizer's floor (eps or epsilon). So its "
        f"values, which span {span}, get {span.width / scale:,.0f} of its {steps:,} steps."
    )


def _of_constant(constant: Constant, run: Unrounded) -> str:
    exact, rounded, span = constant.exact, constant.rounded, Span.of(constant.exact)
    if not span.width and not rounded.any():
        return (
            f"Its constant {span.low:.3g} rounds to zero. Use a larger one, or fold it into "
            "the weights of a layer beside it."
        )
    if not span.width:
        return f"Its constant {span.low:.3g} rounds to {Span.of(rounded).low:.3g}."
    if constant.node in constant.main_op.all_input_nodes[2:]:
        worst = error(exact, rounded).abs().argmax()
        before, after = (float(each.flatten()[worst]) for each in (exact, rounded))
        return f"The loss is in its bias, in which {before:.3g} becomes {after:.3g}."
    lost = float(((rounded == 0) & (exact != 0)).sum() / (exact != 0).sum())
    text = (
        f"The loss is in its weights, which span {span}: {100 * lost:.0f} % of them round to zero."
    )
    floor = None
    if is_dequantize(constant.node):
        _, scale, *_, lowest, highest = run.graph.constant_arguments(constant.node)[:-1]
        floor = _floor(float(torch.as_tensor(scale).max()), highest - lowest, exact, run)
    return f"{text} {floor}" if floor else text


def _magnified(layer: Layer, run: Unrounded) -> LossCause | None:
    """As in `log(x + 0.01)`, where the small values matter as much as the large ones."""
    shifted = [each for each in _readers(layer, run) if short_name(each.main_op) in _SHIFTS]
    for operand in (layer, *shifted):
        step = operand.quantization.scale
        small = float((run.values[operand.node].abs() < _FEW_STEPS * step).double().mean())
        for name in (short_name(each.main_op) for each in _readers(operand, run)):
            if name in _STEEP and small >= _MANY:
                text = (
                    f"The {name} after it is steep near zero, and magnifies the error of small "
                    f"values. {100 * small:.0f} % of them lie within {_FEW_STEPS} steps of zero, "
                    f"and a step is {step:.3g}."
                )
                return LossCause("steep", text, layer.main_op)
    return None


def _readers(layer: Layer, run: Unrounded) -> list[Layer]:
    return [
        other
        for other in run.layers.values()
        if layer.node in map(quantize_behind, other.main_op.all_input_nodes)
    ]


def _sharing_its_scale(layer: Layer, run: Unrounded) -> list[Layer]:
    """The layer itself, and those that read it or another layer that has its scale from it."""
    same, found = {layer.node}, [layer]
    for other in run.layers.values():
        if same.intersection(map(quantize_behind, other.main_op.all_input_nodes)):
            found.append(other)
            if other.quantization == layer.quantization:
                same.add(other.node)
    return found


def _lopsided(layer: Layer, quantization: Quantization, run: Unrounded) -> LossCause | None:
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
    return LossCause("lopsided", text, op)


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


def _clipping(layer: Layer, values: Tensor) -> LossCause | None:
    quantization = layer.quantization
    covered = Span(*quantization.float_range)
    margin = 2 * quantization.scale
    clipped = values.clamp(covered.low - margin, covered.high + margin)
    rounded = quantization.rounded(values)
    if energy(error(values, clipped)) <= energy(error(values, rounded)) / 2:
        return None
    text = f"It clips: its values span {Span.of(values)}, and its quantized range is {covered}."
    return LossCause("clipping", text, layer.main_op)


def _coarse(layer: Layer, values: Tensor) -> LossCause | None:
    sizes = values[values != 0].abs()
    lost = float((sizes < layer.quantization.scale / 2).double().mean()) if sizes.numel() else 0
    if lost < 1 / 2:
        return None
    text = (
        f"{100 * lost:.0f} % of its values round to zero. Their median size is "
        f"{float(sizes.median()):.3g}, and its quantized range is "
        f"{Span(*layer.quantization.float_range)}."
    )
    return LossCause("coarse", text, layer.main_op)


def _uneven(layer: Layer, values: Tensor) -> LossCause | None:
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
    return LossCause("lopsided", text, layer.main_op)


# The ranges that inputs take, and whether the calibration data's range suits them.


# A range is far outside another if both together are this many times as wide as the other,
_FAR = 4
# and a sliver of it if it would get fewer than 8 of 256 steps.
_SLIVER = 1 / 32


_ZERO = Span(0.0, 0.0)


def float_spans(samples: Iterable[Inputs]) -> dict[int, Span]:
    """The range of each float input over all samples, by its position among the inputs."""
    spans: dict[int, Span] = {}
    for sample in samples:
        for position, tensor in enumerate(sample.tensors):
            if tensor.is_floating_point():
                span = Span.of(tensor)
                spans[position] = spans.get(position, span) | span
    return spans


def calibration_warnings(
    calibrated: Mapping[int, Span],
    example: Inputs,
    example_sqnr: Callable[[], float | None],
    state: Container[int] = (),
) -> Iterator[CaseWarning]:
    """Warn of an example unlike the calibration data. It may be a placeholder, so it passes."""
    for position, span in float_spans([example]).items():
        theirs = calibrated[position]
        if not theirs.width:
            yield WarningCode.CONSTANT_CALIBRATION.saying(
                f"Input {position} is {theirs.low + 0.0:g} throughout calibration, so its range is "
                "unknown and this pass proves little. Calibrate with the values that it really "
                "takes; for a recurrent state, give the check state={input: output}."
            )
        # A state usually starts at zero.
        if position not in state and (misfit := misfit_of(span, theirs)):
            sqnr = example_sqnr()
            cost = (
                f" SQNR is only {sqnr:g} dB on it." if sqnr is not None and sqnr < POOR_SQNR else ""
            )
            yield WarningCode.EXAMPLE_OUT_OF_RANGE.saying(
                f"Input {position} of the example spans {span}, {misfit} the calibration data's "
                f"{theirs}.{cost} If the example is real data, calibrate with data like it."
            )


def calibration_problem(
    calibrated: Mapping[int, Span], data: JudgedData, typical: Inputs
) -> str | None:
    """How calibration fails to suit the sample that stands for the judged data."""
    for position, span in float_spans([typical]).items():
        if (
            span.peak
            and position in calibrated
            and (misfit := misfit_of(span, calibrated[position]))
        ):
            remedy = "Calibrate with data that is scaled like the real input."
            if data.name == "calibration":
                remedy = "A few of its samples are far larger than the rest: leave those out."
            return (
                f"Calibration does not suit this data. Input {position} of a typical sample spans "
                f"{span}, {misfit} the calibrated {calibrated[position]}. {remedy}"
            )
    return None


def misfit_of(span: Span, calibrated: Span) -> str | None:
    """How a range fails to suit the calibrated one: "far outside" or "a sliver of" it."""
    if (span | calibrated).width > _FAR * calibrated.width:
        return "far outside"
    # A quantized range always includes zero.
    if (span | _ZERO).width < _SLIVER * (calibrated | _ZERO).width:
        return "a sliver of"
    return None
