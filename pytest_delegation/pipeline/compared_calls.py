"""The calls on which a finished program is held against its model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from ..accuracy.ranges import Span
from ..accuracy.same_model import Call, Conversions
from ..graphs.run import Program
from ..inputs.example import Inputs
from ..inputs.order import in_turn
from ..inputs.state import outputs_of
from ..model import ModelUnderTest, in_eval_mode
from ..numerics.quantization import Quantization
from ..numerics.sqnr import sqnr
from ..options import SOUND_SQNR
from ..programs import Quantized
from .state import with_state

_STAND_INS = 8
# So few scores can agree on one example by chance.
_FEW_VALUES = 3
# The methods of a program with buffers take this many more turns, so that each follows each.
_SECOND_ROUND = 16
_WITHOUT_RANGE = (-3.0, 3.0)
# One sample seldom fills more than this of a range that many have set.
_SHARE_OF_RANGE = 2 / 3

Takes = Sequence[Quantization | None]


def has_data(model: ModelUnderTest) -> bool:
    return model.calibration is not None or model.evaluation is not None


def fitted(example: Inputs, takes: Takes) -> Inputs:
    """The example, with each tensor that the program's range does not suit moved into it.

    Such a tensor is taken for a placeholder, as `torch.randn` is for a model of pixels.
    """

    def within(leaf: Any, conversion: Quantization | None) -> Any:
        if not (conversion and _is_float(leaf) and (span := Span.of(leaf)).width):
            return leaf
        if sqnr(leaf, conversion.rounded(leaf.float())) >= SOUND_SQNR:
            return leaf
        low, high = conversion.float_range
        # Zero stays where it is, unless the range lies mostly to one side of it.
        factor = min(end / own for end, own in ((low, span.low), (high, span.high)) if own)
        if span.low < 0 < span.high and factor * span.width > (high - low) / 2:
            return leaf * factor * _SHARE_OF_RANGE
        from_the_middle = _SHARE_OF_RANGE * ((leaf - span.low) / span.width - 1 / 2)
        return torch.empty_like(leaf).copy_((low + high) / 2 + from_the_middle * (high - low))

    leaves = tuple(map(within, example.leaves, takes))
    is_same = all(one is other for one, other in zip(leaves, example.leaves, strict=True))
    return example if is_same else replace(example, leaves=leaves)


def with_twins_data(model: ModelUnderTest, takes: Conversions) -> ModelUnderTest:
    """The model with data to calibrate its twin on: the user's, or stand-ins for the example."""
    methods = {}
    for name, each in model.by_method.items():
        if has_data(each):
            each = replace(each, calibration=each.calibration or each.evaluation)
        elif not _is_usable(each, takes[name]):
            each = replace(each, calibration=_stand_ins(each, takes[name]))
        methods[name] = each
    return with_state(model.with_methods(methods))


def _is_usable(model: ModelUnderTest, takes: Takes) -> bool:
    """Whether the example alone is data. A tensor of zeros or ones hardly reaches the weights."""
    example = model.example
    varies = all(Span.of(each).width for each in example.tensors if each.is_floating_point())
    return varies and fitted(example, takes) is example and not model.state


def _stand_ins(model: ModelUnderTest, takes: Takes) -> list[Inputs]:
    """The example, and samples with its values in other orders. Seeded values replace constants."""
    generator = torch.Generator().manual_seed(0)

    def varied(leaf: Any, conversion: Quantization | None) -> Any:
        if not _is_float(leaf) or Span.of(leaf).width:
            return leaf
        low, high = conversion.float_range if conversion else _WITHOUT_RANGE
        # The mean of three has few values near the ends, as real data has.
        share = torch.rand(3, *leaf.shape, generator=generator).mean(0)
        return torch.empty_like(leaf).copy_(low + share * (high - low))

    example = fitted(model.example, takes)
    copies = (example.shuffled(generator) for _ in range(_STAND_INS - 1))
    others = [replace(each, leaves=tuple(map(varied, each.leaves, takes))) for each in copies]
    return [example, *others] if example.tensors else [example]


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


@dataclass(frozen=True)
class _Samples:
    """Some of one method's samples. They can be iterated over any number of times."""

    method: str
    role: str
    samples: Iterable[Inputs]
    may_clip: bool

    def __iter__(self) -> Iterator[Call]:
        first = 0
        for sample in self.samples:
            rows = sample.batch_size or 1
            name = f"{self.role} sample {first}"
            if self.role == "example":
                name = "the example input"
            elif rows > 1:
                name = f"{self.role} samples {first}-{first + rows - 1}"
            is_made_up = self.role == "made-up"
            yield Call(self.method, name, sample.leaves, self.may_clip, is_made_up=is_made_up)
            first += rows


class ComparedCalls:
    """All calibration data and then all evaluation data, with the methods in turn."""

    def __init__(
        self,
        given: ModelUnderTest,
        for_twin: ModelUnderTest,
        twins: Mapping[str, Quantized],
        takes: Conversions,
        *,
        has_buffers: bool,
    ) -> None:
        """`given` has the user's data, and `for_twin` is what `with_twins_data` made of it."""
        self._are_in_turn = has_buffers and len(twins) > 1
        self._rounds = {
            name: list(
                _rounds_of(
                    name, each, for_twin.by_method[name], twins[name], takes[name], has_buffers
                )
            )
            for name, each in given.by_method.items()
        }

    def __call__(self) -> Iterator[Call]:
        count = max(map(len, self._rounds.values()))
        for number in range(count):
            for position, call in enumerate(self._round(number)):
                # The methods of one program reset their own state, if they need to.
                yield replace(call, restarts=number > 0 and position == 0 and not self._are_in_turn)
        if self._are_in_turn and count == 1:
            yield from islice(self._round(0), _SECOND_ROUND)

    def _round(self, number: int) -> Iterator[Call]:
        """A method without data for this round takes part again, if others read its buffers."""
        samples = {
            name: own[min(number, len(own) - 1)]
            for name, own in self._rounds.items()
            if number < len(own) or self._are_in_turn
        }
        return (call for _, call in in_turn(samples))


def _rounds_of(
    method: str,
    given: ModelUnderTest,
    for_twin: ModelUnderTest,
    quantized: Quantized,
    takes: Takes,
    has_buffers: bool,
) -> Iterator[Iterable[Call]]:
    twin, came_quantized = quantized.runnable, quantized.unrounded is not None
    # The same scales at the inputs show that the export saw the twin's data.
    is_alike = _has_the_twins_inputs(twin, takes)
    is_named = given.calibration is not None or given.recipe.lower or came_quantized
    is_the_exports = is_alike and bool(is_named)
    # Unless the user has named that data as the export's, the export may have seen more.
    was_seen = is_the_exports or (is_alike and _has_one_extreme(for_twin.calibration_samples()))
    if given.calibration is not None:
        yield _Samples(method, "calibration", given.calibration, not is_the_exports)
    elif given.evaluation is not None:
        yield _Samples(method, "evaluation", given.evaluation, not was_seen)
        return
    elif not _is_usable(given, takes):
        yield _Samples(method, "made-up", for_twin.calibration_samples(), not is_the_exports)
    else:
        example = _Samples(method, "example", [given.example], not was_seen)
        more = _stand_ins(given, takes)[1:] if has_buffers or _has_few_outputs(given) else []
        yield list(chain(example, _Samples(method, "made-up", more, not is_the_exports)))
    if given.evaluation is not None:
        yield _Samples(method, "evaluation", given.evaluation, not is_the_exports)


def _has_the_twins_inputs(twin: Program, takes: Takes) -> bool:
    pairs = [
        (theirs, ours)
        for theirs, ours in zip(takes, map(Quantization.of_input, twin.inputs), strict=True)
        if theirs and ours
    ]
    # ExecuTorch 1.1 writes a scale with twelve decimals.
    return bool(pairs) and all(
        theirs.zero_point == ours.zero_point and abs(theirs.scale - ours.scale) < 1e-12
        for theirs, ours in pairs
    )


def _has_one_extreme(samples: Iterable[Inputs]) -> bool:
    """Whether one value alone sets the range. Any set of saturated images has the same range."""
    peak, count = 0.0, 0
    for sample in samples:
        for tensor in filter(_is_float, sample.tensors):
            if (own := Span.of(tensor).peak) > peak:
                peak, count = own, 0
            count += int((tensor.abs() == peak).sum())
    return count == 1


def _has_few_outputs(model: ModelUnderTest) -> bool:
    outputs = outputs_of(in_eval_mode(model.module), model.example) or ()
    return sum(each.numel() for each in outputs if isinstance(each, Tensor)) < _FEW_VALUES
