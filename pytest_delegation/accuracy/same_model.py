"""Tell whether a finished program was made from this model, by its outputs alone.

Quantization changes the outputs too, and nobody knows how the program was calibrated. So the model
is quantized anew, and the program may be several times as far from the model as that twin is.
`benchmarks/stale_files.py` measures what that catches, and what it lets pass.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from ..findings import AgainstModel
from ..graphs.run import Program
from ..numerics.compare import distance
from ..numerics.expected import Choice, Expectation, Leaves, measured_nodes, picks_of
from ..numerics.quantization import Originals, Quantization
from ..numerics.sqnr import decibels, energy, error
from .unrounded import Unrounded

# The program's error may have this many times the energy of the twin's.
_MARGIN = 10.0
# Where the twin is poor itself, that would let anything pass. These two then set the limit.
_MOST_SHARE_OF_SIGNAL = 1 / 4
_LEAST_MARGIN = 2.0
# What lies beyond the range of the program's output is no error, up to this share of the signal.
_MOST_CUT_OFF = 1 / 4
# Half precision alone does this much, as a share of the signal.
_LEAST_NOISE = 1e-5
# Near ties flip this share of truth values and other integers.
_LEAST_FLIPS = 0.01
_SAMPLES = 8
# Each round of copies that fills up the samples is this much smaller, and so rounds anew.
_SHRINKING = 0.02
# A program that was calibrated on other data clips, and stops that on smaller inputs. The error of
# other weights only shrinks in step with the input. It must fall this much further to be excused.
_SMALLER_INPUTS = (0.7, 0.5, 0.25)
_FASTER_FALL = 2.5
_MOST_GAIN = 2.0
_EIGHT_BIT_STEPS = 255


@dataclass(frozen=True)
class Subject:
    """A finished program, as a function of the model's inputs that gives the model's outputs."""

    name: str
    first_call: Callable[[Leaves], list[Any]]
    # How it quantizes each input and output, if it shows that.
    takes: Sequence[Quantization | None]
    returns: Sequence[Quantization | None]


@dataclass(frozen=True)
class _Energies:
    """Of one output, summed over the samples."""

    output: int
    signal: float
    error: float
    twins_error: float
    limit: float

    @property
    def passes(self) -> bool:
        return self.error <= self.limit


class SameModel:
    """`float_program` is None for a model that came quantized, or that is not to be quantized."""

    def __init__(
        self, subject: Subject, float_program: Program | None, twin: Program, samples: list[Leaves]
    ) -> None:
        self._subject, self._float, self._twin = subject, float_program, twin
        rounds = (1 - _SHRINKING * (n // len(samples)) for n in range(_SAMPLES))
        self._samples = list(map(_scaled, islice(cycle(samples), _SAMPLES), rounds))
        inputs = list(map(self._as_the_program_sees, self._samples))
        self._actual = list(map(subject.first_call, inputs))
        self._inputs = inputs
        self._exact = [self._exact_outputs(each) for each in inputs]
        self._twins = [twin.values_of(each, measured_nodes(twin)) for each in inputs]
        self._outputs = [
            n
            for n, value in enumerate(self._exact[0])
            if isinstance(value, Tensor) and value.numel()
        ]

    def verdict(self, other_twins: Iterable[Callable[[], Program | None]]) -> AgainstModel:
        """The program may be near to one of `other_twins` instead. Each is made only if needed."""
        found = [self._energies(output) for output in self._outputs]
        for make_twin in other_twins:
            if not all(each.passes for each in found) and (other := make_twin()):
                others = [other.values_of(each, measured_nodes(other)) for each in self._inputs]
                found = [self._or_against(others, each) for each in found]
        for factor in _SMALLER_INPUTS:
            if not all(each.passes for each in found):
                found = self._or_on_smaller_inputs(factor, found)
        verdict = AgainstModel(program=self._subject.name, matches=True, samples=_SAMPLES)
        if not found:
            return verdict
        worst = max(found, key=lambda each: each.error / (each.limit or 1))
        return replace(
            verdict,
            matches=worst.passes,
            output=worst.output,
            sqnr_db=round(decibels(worst.signal, worst.error), 1),
            fresh_sqnr_db=round(decibels(worst.signal, worst.twins_error), 1),
            least_sqnr_db=round(decibels(worst.signal, worst.limit), 1),
            max_steps=max(map(self._steps_from_twin, self._outputs)),
        )

    def _as_the_program_sees(self, leaves: Leaves) -> Leaves:
        """Its calibration has set what it makes of an input, so the model gets the same."""
        return tuple(
            torch.empty_like(leaf).copy_(conversion.rounded(leaf.float())) if conversion else leaf
            for leaf, conversion in zip(leaves, self._subject.takes, strict=True)
        )

    def _exact_outputs(self, leaves: Leaves) -> list[Any]:
        if self._float:
            return self._float.values_of(leaves, measured_nodes(self._float))
        outputs = self._twin.values_of(leaves, measured_nodes(self._twin))
        if not self._twin.is_quantized:
            return outputs
        return [
            Unrounded(self._twin, leaves, n, Originals()).output
            if isinstance(value, Tensor)
            else value
            for n, value in enumerate(outputs)
        ]

    def _energies(self, output: int) -> _Energies:
        exact = [each[output] for each in self._exact]
        pairs = zip(exact, (each[output] for each in self._twins), strict=True)
        count = sum(each.numel() for each in exact)
        if exact[0].is_floating_point():
            signal = sum(map(energy, exact))
            twins = sum(energy(error(a, b)) for a, b in pairs if a.shape == b.shape)
            conversion = self._subject.returns[output]
            # Rounding to the output's step does this much, however exact all before it is.
            rounding = count * conversion.scale**2 / 12 if conversion else 0.0
            least = max(signal * _LEAST_NOISE, rounding)
        else:
            signal, least = count, count * _LEAST_FLIPS
            twins = sum(int((a != b).sum()) for a, b in pairs if a.shape == b.shape)
        most = max(signal * _MOST_SHARE_OF_SIGNAL, twins * _LEAST_MARGIN)
        limit = min(twins * max(_MARGIN, _MARGIN / 2 * self._coarseness(output)), most)
        errors = (
            self._error(output, wanted, self._actual) for wanted in (self._exact, self._twins)
        )
        return _Energies(output, signal, min(errors), twins, max(limit, _MARGIN * least))

    def _coarseness(self, output: int) -> float:
        """Calibrated on more data than the twin, a program has larger steps, and so more noise.

        Those inside it are taken to lie between its input's and its output's.
        """

        def ratio(theirs: Quantization | None, ours: Quantization | None) -> float:
            return max(1.0, theirs.scale / ours.scale) if theirs and ours else 1.0

        at_inputs = map(ratio, self._subject.takes, map(Quantization.of_input, self._twin.inputs))
        return max(at_inputs) * ratio(self._subject.returns[output], self._twins_conversion(output))

    def _twins_conversion(self, output: int) -> Quantization | None:
        return Quantization.of(measured_nodes(self._twin)[output])

    def _error(self, output: int, wanted: list[list[Any]], actual: list[list[Any]]) -> float:
        total, conversion = 0.0, self._subject.returns[output]
        for values, found, exact in zip(wanted, actual, self._exact, strict=True):
            value = values[output]
            if value.shape == found[output].shape == exact[output].shape:
                value = _with_the_programs_sum(value, found[output], exact[output], conversion)
            total += energy(self._distance(output, value, found[output]).nan_to_num(1e100, 1e100))
        return total

    def _distance(self, output: int, value: Tensor, found: Tensor) -> Tensor:
        if picks := picks_of(self._twin.outputs[output]):
            choice = Choice(value.double() * picks.sign, picks.dim)
            return distance(Expectation(found, 1.0, 0.0, choice=choice), found)
        if value.shape != found.shape:
            # The size of an output such as that of `nonzero` changes with its values.
            return torch.zeros(())
        if not value.is_floating_point():
            return (value != found).double()
        if conversion := self._subject.returns[output]:
            within = value.clamp(*conversion.float_range)
            if energy(value - within) < energy(value) * _MOST_CUT_OFF:
                value = within
        return error(value, found).abs()

    def _or_against(self, wanted: list[list[Any]], found: _Energies) -> _Energies:
        other = replace(found, error=self._error(found.output, wanted, self._actual))
        return other if other.passes and not found.passes else found

    def _or_on_smaller_inputs(self, factor: float, found: list[_Energies]) -> list[_Energies]:
        inputs = [self._as_the_program_sees(_scaled(each, factor)) for each in self._samples]
        wanted = list(map(self._exact_outputs, inputs))
        actual = list(map(self._subject.first_call, inputs))
        excused = []
        for each in found:
            smaller = replace(each, error=self._error(each.output, wanted, actual))
            has_fallen = smaller.error * _FASTER_FALL < each.error * factor**2
            excused.append(smaller if smaller.passes and has_fallen and not each.passes else each)
        return excused

    def _steps_from_twin(self, output: int) -> float:
        twins = [each[output] for each in self._twins]
        step = 1.0
        if conversion := self._twins_conversion(output):
            step = conversion.scale
        elif twins[0].is_floating_point():
            peak = max(float(each.nan_to_num(0.0, 0.0, 0.0).abs().max()) for each in twins)
            step = 2 * peak / _EIGHT_BIT_STEPS or 1.0
        pairs = zip(self._twins, self._actual, strict=True)
        largest = max(float(self._distance(output, a[output], b[output]).max()) for a, b in pairs)
        return round(min(largest / step, 1e9), 2)


def _with_the_programs_sum(
    value: Tensor, found: Tensor, exact: Tensor, conversion: Quantization | None
) -> Tensor:
    """If `exact` is a softmax or its logarithm, scale each row of `value` to fit the program's.

    A softmax divides by one sum. Calibrated on one sample, it clips that on almost any other.
    """
    if not exact.is_floating_point() or not found.is_floating_point() or exact.ndim == 0:
        return value
    is_logarithm = bool(exact.max() <= 0)
    ours, theirs, shares = (x.exp() if is_logarithm else x for x in (value, found, exact))
    for dim in (-1, min(1, exact.ndim - 1)):
        if exact.shape[dim] > 1 and shares.min() >= 0 and (shares.sum(dim) - 1).abs().max() < 0.01:
            # A value at the top of the program's range has been cut off, and tells nothing.
            top = conversion.float_range[1] - conversion.scale / 2 if conversion else torch.inf
            free = ours * (found < top)
            gain = (free * theirs).sum(dim, keepdim=True) / (free * ours).sum(dim, keepdim=True)
            gain = gain.nan_to_num(1.0).clamp(1 / _MOST_GAIN, _MOST_GAIN)
            return value + gain.log() if is_logarithm else value * gain
    return value


def _scaled(leaves: Leaves, factor: float) -> Leaves:
    """Each float tensor drawn towards its own mean, so that it stays within its range."""
    return tuple(
        torch.empty_like(leaf).copy_(leaf.lerp(leaf.mean(), 1 - factor))
        if isinstance(leaf, Tensor) and leaf.is_floating_point()
        else leaf
        for leaf in leaves
    )
