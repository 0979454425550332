"""Run the quantized model, and at each layer carry on from the lowered program's value.

Differences in rounding then cannot add up with depth, so each layer is held to about one step.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from ...execute.graphs.exported import called_op
from ...execute.graphs.quantization import Layer, layers_of, quantize_behind
from ...execute.graphs.runnable import Execution, RunnableGraph
from ...execute.runner import Array

# Sixteen-bit layers are rescaled with multipliers that have no more bits than their results.
_ROUNDING_STEPS = {torch.int16: 4}
# A sixteen-bit function is a table with an entry for every 128th input.
_TABLE_SEGMENT = 128
# A value that is this close to a whole number of steps is not rounded.
_ON_THE_GRID = 0.02
# A layer with fewer elements than this can agree by chance.
ENOUGH_ELEMENTS = 16

# The number of a call, and a layer.
Key = tuple[int, Node]


@dataclass(frozen=True)
class Seen:
    """What a runner saw of one call of the lowered program."""

    leaves: Sequence[Any]
    activations: list[Activation]
    # The values of the layers that the program returns. Their dim order is not open to choice.
    returned: Mapping[Node, Array]


@dataclass(frozen=True, eq=False)
class Visit:
    """One layer in one call: what it should hold, and what the lowered program has for it."""

    call: int
    layer: Layer
    expected: Array
    # The lowered program's value, if it was found.
    actual: Array | None
    # None if the layers before it leave no way to tell.
    limit: float | None
    # The part of the limit that is not for the layers before it.
    own_limit: int

    @property
    def key(self) -> Key:
        return self.call, self.layer.node

    @property
    def steps(self) -> Array:
        return steps_between(self.expected if self.actual is None else self.actual, self.expected)

    @property
    def is_tight(self) -> bool:
        """Whether the layer, if found, agrees with no allowance for the layers before it."""
        return self.limit is not None and self.steps.max() <= self.own_limit

    def is_beyond(self, tolerance: float = 0) -> bool:
        return self.limit is not None and self.steps.max(initial=0) > max(self.limit, tolerance)


class Walk:
    """Looks for each layer among the activations, unless it is `settled` which one it is."""

    def __init__(
        self, graph: RunnableGraph, calls: list[Seen], settled: Mapping[Key, Match]
    ) -> None:
        self.calls = calls
        self.visits: list[Visit] = []
        # The model's outputs in each call, when it carries on from the lowered program's values.
        self.outputs: list[list[Any]] = []
        self._graph = graph
        self._layers = layers_of(graph)
        self._settled = settled
        self._run, self._leeway = Execution(graph), ErrorBound(graph)
        self._integers: dict[Node, Tensor] = {}
        # The activations that some layer was found in.
        self._taken: set[Activation] = set()
        # The taken activations that may really belong to the layer before.
        self._borrowed: set[Activation] = set()
        # The taken activations that agree with their layer only thanks to its leeway.
        self._guessed: set[Activation] = set()
        # Where each computation was found, in case the model makes it twice.
        self._duplicates: dict[object, Activation] = {}
        for number in range(len(calls)):
            self._follow_call(number)

    @property
    def found_count(self) -> int:
        return len(self._taken)

    def again_with(self, key: Key, match: Match) -> Walk:
        return Walk(self._graph, self.calls, {**self._settled, key: match})

    def activations(self, call: int, *, with_a_layer: bool) -> list[Activation]:
        owned = self._taken - self._borrowed
        return [each for each in self.calls[call].activations if (each in owned) == with_a_layer]

    def replay(self, values: Mapping[Key, Array]) -> dict[Key, float]:
        """Carry on from these values, and return the mean steps by which each is off."""
        run, off = Execution(self._graph), {}
        for number, call in enumerate(self.calls):
            for node in run.steps(call.leaves):
                if (value := values.get((number, node))) is not None:
                    off[number, node] = float(steps_between(run.env[node].numpy(), value).mean())
                    _restart(run, node, value)
        return off

    def _follow_call(self, number: int) -> None:
        call, outputs = self.calls[number], {}
        self._leeway.start_call(call.leaves)
        for node in self._run.steps(call.leaves):
            self._leeway.step(node)
            value, layer = self._run.env[node], self._layers.get(node)
            if layer and layer.is_input and value.numel():
                found = matches(value.numpy(), call.activations, 0)
                self._taken.update(match.activation for match in found)
            elif layer and value.numel():
                self.visits.append(self._visit(number, layer))
                _restart(self._run, node, self.visits[-1].actual)
            if layer:
                self._integers[node] = value
            if node in self._graph.outputs:
                outputs[node] = value
        self.outputs.append([outputs.get(node, node) for node in self._graph.outputs])

    def _visit(self, number: int, layer: Layer) -> Visit:
        computed, integers = self._run.env[layer.last_op], self._run.env[layer.node]
        expected, quantization = integers.numpy().copy(), layer.quantization
        change = (computed - quantization.dequantize(integers)).abs() / quantization.scale
        rounded = ~(change <= _ON_THE_GRID)
        # An exact layer only moves or picks values, and may have no tensor of its own.
        is_exact = not rounded.any()

        rounding = _ROUNDING_STEPS.get(quantization.dtype, 1)
        table = None if is_exact else self._table(layer)
        own = rounding + (table.widest_step if table else 0)
        leeway = self._leeway.steps_at(layer, computed)
        inherited = torch.zeros(()) if leeway is None else 2 * leeway
        limit, mean_leeway = own + round(float(inherited.max())), float(inherited.mean())

        call = self.calls[number]
        same = matches(expected, call.activations, 0) if is_exact else []
        # Moving a known tensor teaches nothing new, so any doubt about it stays.
        only_moves = any(match.activation in self._taken for match in same)
        if settled := self._settled.get((number, layer.node)):
            found = [settled]
        elif same and (only_moves or not mean_leeway):
            found = same[:1]
        else:
            near = matches(expected, call.activations, limit)
            computation = number, layer.main_op.target, float(computed.double().sum())
            near = [match for match in near if match.mean_steps <= own + mean_leeway]
            if table:
                # A coarse table can lie further from its function than another layer's tensor.
                near.sort(key=lambda match: steps_between(match.values, table.values).mean())
            found = self._claim(near, computation, own)
        self._taken.update(match.activation for match in found[:1])
        if found and is_exact and found[0].max_steps > own:
            # The difference comes from the layer before it, whose tensor this may be.
            self._borrowed.add(found[0].activation)

        actual = call.returned.get(layer.node)
        if actual is not None:
            self._leeway.found(layer, [actual])
        elif found and not only_moves:
            # So many elements do not agree by chance, which ends the doubt of earlier layers.
            is_certain = expected.size >= ENOUGH_ELEMENTS and found[0].max_steps <= rounding
            doubt = 0 if is_certain else mean_leeway
            about_as_near = max(2 * found[0].mean_steps, rounding + doubt)
            candidates = [match.values for match in found if match.mean_steps <= about_as_near]
            if found[0].activation in self._guessed:
                # The layer may be fused away after all, and then had PyTorch's value.
                candidates.append(expected)
            self._leeway.found(layer, candidates)
        else:
            self._leeway.not_found(layer, rounded)
        if found and actual is None:
            actual = found[0].values
        return Visit(number, layer, expected, actual, None if leeway is None else limit, own)

    def _claim(self, near: list[Match], computation: object, own_limit: int) -> list[Match]:
        """The layer's own match and then its rivals, or nothing if it has none of its own.

        To lie close to an earlier layer's tensor says nothing, unless that layer computes the
        very same, in which case lowering merges the two. A wide leeway fits almost any small
        tensor, so a match that needed one gives way to a match that does not.
        """

        def is_tight(match: Match) -> bool:
            return match.max_steps <= own_limit

        free = [
            match
            for match in near
            if match.activation not in self._taken
            or (match.activation in self._guessed and is_tight(match))
        ]
        duplicates = [m for m in near if m.activation is self._duplicates.get(computation)]
        rivals = [*free[:1], *duplicates[:1]]
        if not rivals:
            return []
        # A small tensor of a later layer can lie within a step by chance.
        own = min(filter(is_tight, rivals), key=lambda match: match.mean_steps, default=rivals[0])
        self._duplicates[computation] = own.activation
        if is_tight(own):
            self._guessed.discard(own.activation)
        else:
            self._guessed.add(own.activation)
        return [own, *near]

    def _table(self, layer: Layer) -> _Table | None:
        """None unless the layer is a 16-bit function of one tensor."""
        sources = [quantize_behind(node) for node in layer.last_op.all_input_nodes]
        before = self._layers.get(sources[0]) if len(sources) == 1 and sources[0] else None
        if before is None or before.quantization.dtype != torch.int16:
            return None
        integers = self._integers[before.node].int()
        if integers.shape != self._run.env[layer.node].shape:
            return None
        beyond = integers % _TABLE_SEGMENT
        low, middle, high, entry, next_entry = (
            layer.quantization.quantize(
                layer.apply_last_op(before.quantization.dequantize(integers + offset))
            ).int()
            for offset in (-_TABLE_SEGMENT, 0, _TABLE_SEGMENT, -beyond, _TABLE_SEGMENT - beyond)
        )
        widest_step = int(torch.maximum((low - middle).abs(), (high - middle).abs()).max())
        return _Table(
            widest_step, (entry + (next_entry - entry) * beyond // _TABLE_SEGMENT).numpy()
        )


class _Table(NamedTuple):
    # How far the function moves between two entries.
    widest_step: int
    # The layer's value, interpolated between the entries.
    values: Array


def _restart(run: Execution, node: Node, values: Array | None) -> None:
    if values is not None:
        # Into the tensor that is there, because later views need its strides.
        run.env[node].copy_(torch.tensor(values))


# How far a layer may lie from PyTorch's value when the one before it could not be looked at.
# A layer that lowering fused away was rounded in another way, or not at all. Two more runs of the
# model carry that doubt along, one step to either side, until a layer is found again.


class ErrorBound:
    """Call `step` for every node that the main run yields."""

    def __init__(self, graph: RunnableGraph) -> None:
        self._runs = [Execution(graph), Execution(graph)]
        self._calls: list[Iterator[Node]] = []
        # For a quantize node, what each run dequantizes in its place.
        self._loose: dict[Node, list[Tensor]] = {}
        self._doubtful: set[Node] = set()
        self._generator = torch.Generator().manual_seed(0)

    def start_call(self, leaves: Sequence[Any]) -> None:
        self._calls = [run.steps(leaves) for run in self._runs]

    def step(self, node: Node) -> None:
        if called_op(node).startswith("higher_order."):
            # The layers in a branch are out of reach, and so is their rounding.
            self._doubtful.add(node)
        if self._doubtful.intersection(node.all_input_nodes):
            self._doubtful.add(node)
        try:
            for call in self._calls:
                next(call)
        except (RuntimeError, IndexError):
            # A value that is off by a step may be invalid here, as an index for one.
            self._runs, self._calls = [], []
        if (source := quantize_behind(node)) in self._loose:
            for run, value in zip(self._runs, self._loose[source], strict=False):
                run.env[node] = torch.empty_like(run.env[node]).copy_(value)

    def steps_at(self, layer: Layer, computed: Tensor) -> Tensor | None:
        """The leeway of each element, or None if unknown. `computed` is the main run's value."""
        values = [run.env[layer.last_op] for run in self._runs]
        if layer.node in self._doubtful or {value.shape for value in values} != {computed.shape}:
            return None
        one, other = (
            (value - computed).abs().masked_fill(value == computed, 0) for value in values
        )
        steps = torch.maximum(one, other) / layer.quantization.scale
        return steps if steps.isfinite().all() else None

    def found(self, layer: Layer, candidates: Sequence[Array]) -> None:
        """Carry on from the lowered program's value, or around all that might be it."""
        self._doubtful.discard(layer.node)
        ends = np.min(candidates, axis=0), np.max(candidates, axis=0)
        self._loose[layer.node] = [layer.quantization.dequantize(torch.tensor(x)) for x in ends]

    def not_found(self, layer: Layer, rounded: Tensor) -> None:
        """Carry on unrounded and unclipped. `rounded` marks the elements that rounding changes."""
        values = [run.env[layer.last_op].clone() for run in self._runs]
        if {value.shape for value in values} != {rounded.shape}:
            self._loose.pop(layer.node, None)
            return
        if rounded.any():
            signs = torch.randint(2, rounded.shape, generator=self._generator) * 2 - 1
            offset = signs * rounded * layer.quantization.scale
            values = [values[0] + offset, values[1] - offset]
        self._loose[layer.node] = values


# Find a layer's value among the lowered program's activations.
# Lowering renames tensors, fuses some away and moves transposes across ops, and its own records of
# where a tensor came from are incomplete. So a tensor is known by its values, in any dim order.


# An arrangement is compared in full only if this many of its elements agree.
_PROBES = 256
_MOST_PERMUTED_DIMS = 5


class Activation:
    """One value of the lowered program, in each of the forms that the program gave it."""

    def __init__(self, forms: Sequence[Array]) -> None:
        self.kind = forms[0].dtype, forms[0].size
        self.low, self.high, self.mean = _outline(forms[0])
        self._forms = forms

    def arrangements(self, shape: Sequence[int]) -> Iterator[Array]:
        """Views whose elements, read in order, might be those of a tensor of this shape."""
        sizes = [size for size in shape if size != 1]
        if self.low == self.high:
            yield self._forms[0]
            return
        for form in map(np.squeeze, self._forms):
            for order in _orders(form.ndim):
                yield form.transpose(order)
            for order in _orders(len(sizes)) if list(form.shape) != sizes else ():
                yield form.reshape([sizes[dim] for dim in order]).transpose(np.argsort(order))


@dataclass(frozen=True, eq=False)
class Match:
    activation: Activation
    # The activation's elements, in the shape of the expected value.
    values: Array
    mean_steps: float
    max_steps: int


def steps_between(one: Array, other: Array) -> Array:
    return np.abs(one.astype(np.int32) - other)  # type: ignore[no-any-return]


def matches(expected: Array, activations: Sequence[Activation], limit: float) -> list[Match]:
    """All arrangements that lie within the limit everywhere, the nearest first."""
    low, high, mean = _outline(expected)
    reach = limit + 1e-6
    # Each layer meets every activation here, so this is plain arithmetic and not NumPy's.
    alike = [
        a
        for a in activations
        if abs(a.mean - mean) < reach and abs(a.low - low) < reach and abs(a.high - high) < reach
    ]
    found: dict[tuple[Activation, bytes], Match] = {}
    for activation, view, probed in _probed(expected, alike):
        if probed.max() <= limit and (key := (activation, view.tobytes())) not in found:
            steps = steps_between(values := view.reshape(expected.shape), expected)
            if steps.max() <= limit:
                found[key] = Match(activation, values, float(steps.mean()), int(steps.max()))
    return sorted(found.values(), key=lambda match: match.mean_steps)


def nearest(expected: Array, activations: Sequence[Activation]) -> Match | None:
    best = min(_probed(expected, activations), key=lambda each: each[2].mean(), default=None)
    if best is None:
        return None
    values = best[1].reshape(expected.shape)
    steps = steps_between(values, expected)
    return Match(best[0], values, float(steps.mean()), int(steps.max()))


def _probed(
    expected: Array, activations: Sequence[Activation]
) -> Iterator[tuple[Activation, Array, Array]]:
    """Each arrangement of the right size and type, and how far off some of its elements are."""
    positions = np.arange(expected.size)
    if expected.size > _PROBES:
        positions = np.random.default_rng(0).integers(expected.size, size=_PROBES)
    wanted = expected.flat[positions]
    for activation in activations:
        if activation.kind == (expected.dtype, expected.size):
            for view in activation.arrangements(expected.shape):
                yield activation, view, steps_between(view.flat[positions], wanted)


def _orders(rank: int) -> Iterator[tuple[int, ...]]:
    fixed = tuple(range(max(0, rank - _MOST_PERMUTED_DIMS)))
    return (fixed + order for order in permutations(range(len(fixed), rank)))


def _outline(values: Array) -> tuple[float, float, float]:
    """Figures that no dim order changes, and that differ by no more than the elements do."""
    return float(values.min()), float(values.max()), float(values.mean())
