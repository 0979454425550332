"""Tell by its outputs whether a finished program was made from this model.

The program and the model make the same calls, on all of the user's data and with their state.
Quantization explains three kinds of difference, and each is measured on the model quantized anew,
the reference model: the rounding of activations, the rounding of weights, and clipping. Clipping is
excused only where the program's calibration is unknown, and the data cannot rule it out.

`benchmarks/stale_files.py` measures what this catches, and what it lets pass.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ...build.producers import FileBuild
from ...build.reference import Leaves, measured_nodes, picks_of
from ...core.findings import AgainstModel
from ...execute.compare import decibels, energy, error, score_gap
from ...execute.graphs.quantization import Layer, Quantization, Span
from ...execute.graphs.runnable import GraphRunner, RunnableGraph
from ..accuracy.unrounded import ActivationChange, Unquantizing
from .calls import ComparedCall

# The program's error may have this many times the energy of the reference's rounding noise,
_MARGIN = 10.0
# and of what the reference's weights lose, since the program's may be rounded in another way.
_WEIGHTS_MARGIN = 3.0
# Where the reference is poor itself, that would let anything pass. These two then set the limit,
# and a match that needs the second proves little.
_MOST_SHARE_OF_SIGNAL = 1 / 4
_LEAST_MARGIN = 2.0
# Half precision alone does this much, as a share of the signal.
_LEAST_NOISE = 1e-5
# Near ties flip this share of truth values and other integers.
_LEAST_FLIPS = 1e-3

# Any calibration that suits the data reaches this share of a typical sample's activations.
_LEAST_REACH = 1 / 2
# Clipping stops on quieter inputs, while the error of other weights shrinks in step with the
# input. It must fall this much further than that.
_QUIETER = (0.7, 0.5, 0.25)
_FASTER_FALL = 2.5
# A few of the worst calls can clip through their mean or a bias, however quiet they get.
_SHARE_THAT_STOPS = 3 / 4
_MOST_GAIN = 2.0

# The typical range of an activation comes from this many calls.
_RANGE_CALLS = 32
# Before a program fails, this many of its worst calls get more draws of noise, and the excuses.
_WORST_CALLS, _DRAWS = 16, 8
_MOST_NAMED = 5
_EIGHT_BIT_STEPS = 255

Graphs = Mapping[str, RunnableGraph]
# A method, and the position of one of its outputs.
_Output = tuple[str, int]


@dataclass(frozen=True)
class _Row:
    """One output in one call. All figures but `steps` are energies."""

    number: int
    call: ComparedCall
    signal: float
    # The program's distance from the model or a reference, whichever is nearest.
    error: float
    reference_error: float
    # What rounding the activations does, and the weights, and the least that any rounding does.
    noise: float
    weights: float
    floor: float
    # The most that clipping could do.
    clipping: float
    # How far the program is from the reference.
    steps: float


class SameModel:
    def __init__(
        self,
        build: FileBuild,
        floats: Graphs | None,
        references: Graphs,
        other_references: Callable[[], Graphs | None],
        calls: Callable[[], Iterator[ComparedCall]],
    ) -> None:
        """`floats` is None for a model that came quantized. `calls` is called for each pass.

        `other_references` have one scale for each weight tensor, if the program may have that.
        """
        self._name, self._program = build.program.name, build.as_model
        self._boundaries, self._buffers = build.boundaries, build.model.buffer_names
        self._references, self._make_other_references, self._calls = (
            references,
            other_references,
            calls,
        )
        self._generator = torch.Generator().manual_seed(0)
        self._reference = self._runner(references)
        self._unrounded = self._variant(lambda layer, value: value)
        self._float = self._runner(floats) if floats else self._variant(lambda _, value: value)
        # Converting can lose the update of a buffer. The reference then shows only the noise.
        self._reference_is_sound = self._reference.buffers.keys() == self._float.buffers.keys()
        # By layer, output or input, the range of a typical call.
        self._typical: dict[object, Span] = {}
        self._note_typical_ranges()

    def verdicts(self) -> dict[str, AgainstModel]:
        """The verdict on each method, with the figures of its worst output."""
        found: dict[str, list[AgainstModel]] = {method: [] for method in self._references}
        for output, rows in self._measured(self._numbered()).items():
            found[output[0]].append(self._verdict(output, rows))
        without_outputs = AgainstModel(program=self._name, matches=True)
        return {name: _worst_of(each) if each else without_outputs for name, each in found.items()}

    def _verdict(self, output: _Output, rows: list[_Row]) -> AgainstModel:
        wrong = self._wrong_rows(output, rows)
        is_near = self._holds(output, rows)
        matches = is_near and not wrong
        if not matches:
            matches, wrong = self._on_a_closer_look(output, rows, must_stop=not is_near)
        signal = sum(row.signal for row in rows)
        distinct = max(signal * _MOST_SHARE_OF_SIGNAL, _MARGIN * sum(row.floor for row in rows))
        total = sum(row.error for row in rows)
        own = [row for row in rows if not row.call.is_made_up] or rows
        return AgainstModel(
            program=self._name,
            matches=matches,
            output=output[1],
            samples=len(rows),
            sqnr_db=round(decibels(signal, total), 1),
            fresh_sqnr_db=round(decibels(signal, sum(row.reference_error for row in rows)), 1),
            least_sqnr_db=round(decibels(signal, self._limit(output, rows)), 1),
            proves_little=matches and is_near and total > distinct,
            worst_samples=tuple(row.call.name for row in wrong[:_MOST_NAMED]),
            max_steps=round(max(row.steps for row in own), 2),
        )

    def _on_a_closer_look(
        self, output: _Output, rows: list[_Row], *, must_stop: bool
    ) -> tuple[bool, list[_Row]]:
        """Whether the worst calls can be excused, and those that are wrong on their own.

        With `must_stop`, clipping is an excuse only if the error stops on quieter inputs.
        """
        worst = {row.number for row in _worst_first(rows)[:_WORST_CALLS]}
        # With state, each call depends on all before it.
        calls = [each for each in self._numbered() if each[0] in worst or self._float.buffers]
        rows = self._measured(calls, is_thorough=True)[output]
        unexplained = [replace(row, error=max(0.0, row.error - row.clipping)) for row in rows]
        if (wrong := self._wrong_rows(output, unexplained)) or not self._holds(output, unexplained):
            return False, wrong
        return not must_stop or self._holds(output, rows) or self._stops(output, calls, rows), []

    def _stops(
        self, output: _Output, calls: Sequence[tuple[int, ComparedCall]], rows: list[_Row]
    ) -> bool:
        """Whether the error falls away on quieter inputs, and stays away on the quietest."""
        has_stopped = False
        for factor in _QUIETER:
            quieter = [(number, _scaled(call, factor)) for number, call in calls]
            pairs = zip(rows, self._measured(quieter, is_thorough=True)[output], strict=True)
            best = sorted(pairs, key=lambda pair: pair[1].error)
            before, after = zip(*best[: math.ceil(len(best) * _SHARE_THAT_STOPS)], strict=True)
            in_step = factor**2 * sum(row.error for row in before)
            has_fallen = sum(row.error for row in after) * _FASTER_FALL < in_step
            has_stopped = (has_stopped or has_fallen) and self._holds(output, after)
        return has_stopped

    # The limits.

    def _holds(self, output: _Output, rows: Sequence[_Row]) -> bool:
        return sum(row.error for row in rows) <= self._limit(output, rows)

    def _limit(self, output: _Output, rows: Sequence[_Row]) -> float:
        signal, noise, weights, floor = (
            sum(getattr(row, name) for row in rows)
            for name in ("signal", "noise", "weights", "floor")
        )
        limit = self._margin(output) * noise + _WEIGHTS_MARGIN * weights
        most = max(signal * _MOST_SHARE_OF_SIGNAL, _LEAST_MARGIN * (noise + weights))
        return float(max(min(limit, most), _MARGIN * floor, self._counts_flips(output)))

    def _wrong_rows(self, output: _Output, rows: Sequence[_Row]) -> list[_Row]:
        """Each call is also judged alone, so that a rare class is not lost among the others."""
        if self._counts_flips(output):
            return []
        noise, weights = max(row.noise for row in rows), max(row.weights for row in rows)
        limit = self._margin(output) * noise + _WEIGHTS_MARGIN * weights
        return _worst_first(row for row in rows if row.error > limit + _MARGIN * row.floor)

    def _counts_flips(self, output: _Output) -> bool:
        node = measured_nodes(self._references[output[0]])[output[1]]
        return not node.meta["val"].is_floating_point()

    def _margin(self, output: _Output) -> float:
        """Calibrated on more data than the reference, a program has larger steps and more noise.

        Those inside it are taken to lie between its input's and its output's.
        """
        method, position = output

        def coarseness(
            theirs: Quantization | None, ours: Quantization | None, key: object
        ) -> float:
            return max(1.0, theirs.scale / self._step(ours, key)) if theirs and ours else 1.0

        ours = map(Quantization.of_input, self._references[method].inputs)
        inputs = enumerate(zip(self._boundaries[method].takes, ours, strict=True))
        at_inputs = max((coarseness(*pair, (method, n, "input")) for n, pair in inputs), default=1)
        returns = self._boundaries[method].returns[position]
        at_output = coarseness(returns, self._reference_conversion(output), output)
        return max(_MARGIN, _MARGIN / 2 * at_inputs * at_output)

    # What a fresh program may look like inside.

    def _note_typical_ranges(self) -> None:
        spans: dict[object, list[Span]] = defaultdict(list)

        def note(key: object, value: Any) -> Any:
            if isinstance(value, Tensor) and value.is_floating_point():
                spans[key].append(Span.of(value) | Span(0.0, 0.0))
            return value

        noting = self._variant(lambda layer, value: note(layer.node, value))
        calls = list(self._numbered()) if self._float.buffers else self._spread_calls()
        for _, call, exact, _ in self._played(islice(calls, _RANGE_CALLS), [noting]):
            for position, value in enumerate(exact):
                note((call.method, position), value)
            for position, leaf in enumerate(call.inputs):
                note((call.method, position, "input"), leaf)
        for key, each in spans.items():
            ends = zip(*((span.low, span.high) for span in each), strict=True)
            self._typical[key] = Span(*map(statistics.median, ends))

    def _spread_calls(self) -> list[tuple[int, ComparedCall]]:
        """Some from all over the data, which is often sorted by class."""
        every = max(1, sum(1 for _ in self._calls()) // _RANGE_CALLS)
        return list(islice(self._numbered(), 0, None, every))

    @cached_property
    def _input_share(self) -> tuple[float, float]:
        """How much the program's inputs cover of the reference's range, and of a sample's."""
        of_reference, of_typical = [1.0], [1.0]
        for method, program in self._references.items():
            for position, theirs in enumerate(self._boundaries[method].takes):
                ours = Quantization.of_input(program.inputs[position])
                typical = self._typical.get((method, position, "input"))
                if theirs and ours and typical and typical.width:
                    of_reference.append(theirs.scale * theirs.steps / (ours.scale * ours.steps))
                    of_typical.append(theirs.scale * theirs.steps / typical.width)
        return min(of_reference), min(of_typical)

    def _step(self, references: Quantization, key: object) -> float:
        """The reference's step: no coarser for data beyond the program's range, nor too fine."""
        typical = self._typical.get(key, Span(0.0, 0.0))
        return max(references.scale * self._input_share[0], typical.width / references.steps)

    def _with_noise(self, layer: Layer, value: Tensor) -> Tensor:
        noise = torch.rand(value.shape, generator=self._generator, dtype=value.dtype) - 0.5
        # Zero has an integer of its own, so it is exact.
        return value + (value != 0) * noise * self._step(layer.quantization, layer.node)

    def _least_range(self, key: object) -> Span:
        typical, reach = self._typical[key], _LEAST_REACH * self._input_share[1]
        return Span(typical.low * reach, typical.high * reach)

    def _most_clipped(self, layer: Layer, value: Tensor) -> Tensor:
        if layer.is_input or layer.quantization in self._shown or layer.node not in self._typical:
            return value
        least = self._least_range(layer.node)
        return value.clamp(least.low, least.high)

    @cached_property
    def _shown(self) -> set[Quantization | None]:
        """The reference's quantization of the outputs whose range the program itself shows."""
        return {
            self._reference_conversion((method, position))
            for method, boundary in self._boundaries.items()
            for position, conversion in enumerate(boundary.returns)
            if conversion
        }

    def _reference_conversion(self, output: _Output) -> Quantization | None:
        return Quantization.of(measured_nodes(self._references[output[0]])[output[1]])

    @cached_property
    def _other_references(self) -> list[GraphRunner]:
        others = self._make_other_references()
        return [self._runner(others)] if others else []

    def _variant(self, change: ActivationChange) -> GraphRunner:
        return self._runner(self._references, partial(Unquantizing, change=change))

    def _runner(
        self, graphs: Graphs, interpreter_for: Callable[..., Any] | None = None
    ) -> GraphRunner:
        """The runner's outputs have the scores in the place of an argmax."""
        return GraphRunner(
            graphs, self._buffers, outputs_of=measured_nodes, interpreter_for=interpreter_for
        )

    # The calls.

    def _numbered(self) -> Iterator[tuple[int, ComparedCall]]:
        return enumerate(self._calls())

    def _played(
        self, calls: Iterable[tuple[int, ComparedCall]], variants: Sequence[GraphRunner]
    ) -> Iterator[tuple[int, ComparedCall, list[Any], list[list[Any]]]]:
        """Each call with the outputs of the float model, and those of each variant."""

        def restart() -> None:
            self._program.reset()
            for each in (self._float, *variants):
                each.reset()

        restart()
        for number, call in calls:
            if call.restarts:
                restart()
            leaves = self._as_the_program_sees(call)
            try:
                exact = self._float.run(call.method, leaves)
            except (IndexError, RuntimeError):
                if not self._float.buffers:
                    raise
                # A state can be full, as a cache of keys and values is after its last position.
                restart()
                exact = self._float.run(call.method, leaves)
            yield number, call, exact, [variant.run(call.method, leaves) for variant in variants]

    def _as_the_program_sees(self, call: ComparedCall) -> Leaves:
        """The program rounds and clips its inputs, so the model gets them rounded and clipped."""
        return tuple(
            torch.empty_like(leaf).copy_(conversion.rounded(leaf.float())) if conversion else leaf
            for leaf, conversion in zip(
                call.inputs, self._boundaries[call.method].takes, strict=True
            )
        )

    def _measured(
        self, calls: Iterable[tuple[int, ComparedCall]], *, is_thorough: bool = False
    ) -> dict[_Output, list[_Row]]:
        noisy = [self._variant(self._with_noise) for _ in range(_DRAWS if is_thorough else 1)]
        clipped = [self._variant(self._most_clipped)] if is_thorough else []
        references = [self._reference, *(self._other_references if is_thorough else ())]
        variants = [self._unrounded, *noisy, *clipped, *references]
        rows: dict[_Output, list[_Row]] = defaultdict(list)
        for number, call, exact, values in self._played(calls, variants):
            actual = self._program.run(call.method, call.inputs)
            for position, value in enumerate(exact):
                if isinstance(value, Tensor) and value.numel():
                    own = (each[position] for each in values)
                    outputs = _Outputs(
                        exact=value,
                        actual=actual[position],
                        unrounded=next(own),
                        noisy=[next(own) for _ in noisy],
                        clipped=[next(own) for _ in clipped],
                        references=list(own),
                    )
                    output = call.method, position
                    rows[output].append(self._row(number, call, output, outputs))
        return rows

    def _row(self, number: int, call: ComparedCall, output: _Output, of: "_Outputs") -> _Row:
        conversion = self._boundaries[output[0]].returns[output[1]]

        def visible(value: Tensor) -> Tensor:
            """Without what lies beyond the program's range, as far as calibration explains that."""
            if not (call.may_clip and conversion and output in self._typical):
                return value
            shown = Span(*conversion.float_range) | self._least_range(output)
            return value.clamp(shown.low, shown.high)

        def from_program(value: Tensor) -> float:
            if call.may_clip and value.shape == of.actual.shape == of.exact.shape:
                value = _with_the_programs_sum(value, of.actual, of.exact, conversion)
            return energy(self._distance(output, visible(value), of.actual))

        near = [of.exact, of.unrounded, *of.references] if self._reference_is_sound else [of.exact]
        count, is_float = of.exact.numel(), of.exact.is_floating_point()
        signal = energy(of.exact) if is_float else count
        # Rounding to the output's step does this much, however exact all before it is.
        rounding = count * conversion.scale**2 / 12 if conversion else 0.0
        clipping = (_apart(visible(of.unrounded), visible(each)) for each in of.clipped)
        from_reference = self._distance(output, visible(of.references[0]), of.actual)
        return _Row(
            number=number,
            call=replace(call, inputs=()),
            signal=signal,
            error=min(map(from_program, near)),
            reference_error=_apart(of.exact, of.references[0]),
            noise=statistics.fmean(_apart(of.unrounded, each) for each in of.noisy),
            weights=_apart(of.exact, of.unrounded) if self._reference_is_sound else 0.0,
            floor=max(signal * _LEAST_NOISE, rounding) if is_float else count * _LEAST_FLIPS,
            clipping=sum(clipping) if call.may_clip else 0.0,
            steps=min(
                float(from_reference.max()) / self._reference_step(output, of.references[0]), 1e9
            ),
        )

    def _distance(self, output: _Output, value: Tensor, actual: Tensor) -> Tensor:
        if picks := picks_of(self._references[output[0]].outputs[output[1]]):
            return score_gap(value.double() * picks.sign, picks.dim, actual).nan_to_num(
                1e100, 1e100
            )
        return _difference(value, actual)

    def _reference_step(self, output: _Output, value: Tensor) -> float:
        if conversion := self._reference_conversion(output):
            return conversion.scale
        if not value.is_floating_point():
            return 1.0
        return 2 * Span.of(value).peak / _EIGHT_BIT_STEPS or 1.0


@dataclass(frozen=True)
class _Outputs:
    """One output in one call: of the float model, the program, and the reference's variants."""

    exact: Tensor
    actual: Tensor
    unrounded: Tensor
    noisy: list[Tensor]
    clipped: list[Tensor]
    references: list[Tensor]


def _difference(one: Tensor, other: Tensor) -> Tensor:
    if one.shape != other.shape:
        # The size of an output such as that of `nonzero` changes with its values.
        return torch.zeros(())
    return error(one, other).abs() if one.is_floating_point() else (one != other).double()


def _apart(one: Tensor, other: Tensor) -> float:
    return energy(_difference(one, other))


def _worst_first(rows: Iterable[_Row]) -> list[_Row]:
    return sorted(rows, key=lambda row: -row.error)


def _worst_of(outputs: Sequence[AgainstModel]) -> AgainstModel:
    def room(each: AgainstModel) -> tuple[bool, bool, float]:
        return each.matches, not each.proves_little, (each.sqnr_db or 0) - (each.least_sqnr_db or 0)

    return replace(min(outputs, key=room), max_steps=max(each.max_steps or 0 for each in outputs))


def _with_the_programs_sum(
    value: Tensor, found: Tensor, exact: Tensor, conversion: Quantization | None
) -> Tensor:
    """If `exact` is a softmax or its logarithm, scale each row of `value` to fit the program's.

    A softmax divides by one sum. Calibrated on one sample, it clips that on almost any other, and
    more so on quieter inputs.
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


def _scaled(call: ComparedCall, factor: float) -> ComparedCall:
    """Each float tensor drawn towards its own mean, so that it stays within its range."""
    leaves = tuple(
        torch.empty_like(leaf).copy_(leaf.lerp(leaf.mean(), 1 - factor))
        if isinstance(leaf, Tensor) and leaf.is_floating_point()
        else leaf
        for leaf in call.inputs
    )
    return replace(call, inputs=leaves)
