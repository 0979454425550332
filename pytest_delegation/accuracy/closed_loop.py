"""Run a model with state as the firmware would: each call gets what the calls before it left.

The float model and the quantized one each keep their own state, so errors can add up.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch import Tensor

from ..findings import FedBack
from ..graphs.run import Program
from ..graphs.turns import Turns
from ..inputs.example import Inputs
from ..inputs.order import in_turn
from ..inputs.state import is_same, with_values
from ..model import JudgedData, ModelUnderTest
from ..numerics.expected import Leaves, measured_nodes, picks_of

# It calls a method of a serialized program as the model is called, and gives the flat outputs.
FileCall = Callable[[str, Sequence[Any]], list[Any]]

# Calibration data only stands in for evaluation data, so its first calls are enough.
_MOST_CALIBRATION_CALLS = 128
# A shorter run has no late steps. They are the last quarter of the longest.
_LEAST_RUN = 8
_LATE_FROM = 3 / 4


@dataclass(frozen=True)
class Rollout:
    """One method's calls. Its buffers come after its own inputs, and after its own outputs."""

    # The samples have the float model's state.
    data: JudgedData
    # For each, the quantized model's first output, and the values by which each is measured.
    rounded: list[list[Any]]


def roll_out(
    model: ModelUnderTest,
    exact: Mapping[str, Program],
    rounded: Mapping[str, Program],
    state: Sequence[FedBack],
    file: FileCall | None = None,
    reset_file: Callable[[], None] = lambda: None,
) -> dict[str, Rollout]:
    """With `file`, that is run in the place of the `rounded` programs."""
    methods = model.by_method
    data = {name: each.judged_in_order() for name, each in methods.items()}
    calls = in_turn({name: each.samples for name, each in data.items()})
    if all(each.name != "evaluation" for each in data.values()):
        calls = islice(calls, _MOST_CALIBRATION_CALLS * len(methods))
    floats, integers = (Turns.of(each, model.buffer_names) for each in (exact, rounded))
    loops = {name: _Loop(each, state) for name, each in methods.items()}
    samples: dict[str, list[Inputs]] = {name: [] for name in methods}
    values: dict[str, list[list[Any]]] = {name: [] for name in methods}
    for name, sample in calls:
        for_float, for_rounded = loops[name].inputs(sample)
        before = floats.buffers
        try:
            outputs = floats.values_of(name, for_float, exact[name].outputs)
        except (IndexError, RuntimeError):
            if not floats.buffers:
                raise
            # A state can be full, as a cache of keys and values is after its last position.
            floats, integers = (Turns.of(each, model.buffer_names) for each in (exact, rounded))
            reset_file()
            before = floats.buffers
            outputs = floats.values_of(name, for_float, exact[name].outputs)
        used = [before[buffer] for buffer in floats.used_by(name)]
        samples[name].append(replace(sample, leaves=(*for_float, *used)))
        if file:
            found = as_measured(file(name, for_rounded), exact[name])
        else:
            nodes = [*rounded[name].outputs[:1], *measured_nodes(rounded[name])]
            found = integers.values_of(name, for_rounded, nodes)
        loops[name].note(outputs, found[1:])
        # A file does not show its buffers.
        found += [None if file else integers.buffers.get(n) for n in floats.updated_by(name)]
        values[name].append(found)
    return {
        name: Rollout(
            replace(data[name], samples=samples[name], late=loops[name].late(bool(floats.buffers))),
            values[name],
        )
        for name in methods
    }


def as_measured(outputs: list[Any], program: Program) -> list[Any]:
    """A file's outputs as a `Rollout` has them. It shows no scores behind an argmax."""
    pairs = zip(outputs, program.outputs, strict=True)
    return [outputs[0], *(None if picks_of(node) else value for value, node in pairs)]


class _Loop:
    """The state that is fed back to one method, of the float model and of the quantized one."""

    def __init__(self, model: ModelUnderTest, state: Sequence[FedBack]) -> None:
        self._pairs = model.state or {}
        self._may_restart = model.state_is_inferred
        self._copies = {each.input: each for each in state if each.method == model.method}
        self._exact: dict[int, Tensor] = {}
        self._rounded: dict[int, Tensor] = {}
        # For each call, how many calls came before it in its run.
        self._steps: list[int] = []

    def inputs(self, sample: Inputs) -> tuple[Leaves, Leaves]:
        # Data that brings its own state shows where a new recording begins.
        goes_on = (is_same(value, sample.leaves[n]) for n, value in self._exact.items())
        if not self._steps or (self._may_restart and not all(goes_on)):
            self._exact, self._rounded = {}, {}
            self._steps.append(0)
        else:
            self._steps.append(self._steps[-1] + 1)
        return with_values(sample, self._exact).leaves, with_values(sample, self._rounded).leaves

    def note(self, exact: Sequence[Any], rounded: Sequence[Any]) -> None:
        for given, returned in self._pairs.items():
            # Both get the float model's token, since after one near tie they could not be compared.
            self._exact[given] = self._rounded[given] = exact[returned]
            if exact[returned].is_floating_point():
                self._rounded[given] = _copied(rounded[returned], self._copies.get(given))

    def late(self, has_buffers: bool) -> frozenset[int]:
        longest = max(self._steps, default=0) + 1
        if longest < _LEAST_RUN or not (self._pairs or has_buffers):
            return frozenset()
        return frozenset(n for n, step in enumerate(self._steps) if step >= longest * _LATE_FROM)


def _copied(value: Tensor, state: FedBack | None) -> Tensor:
    """What the bytes of an output mean as an input."""
    if not (state and state.takes and state.returns and state.takes.scale and state.returns.scale):
        return value
    integers = (value / state.returns.scale).round() + (state.returns.zero_point or 0)
    return (integers - (state.takes.zero_point or 0)) * state.takes.scale
