"""State that the firmware keeps: outputs of one call that are inputs of the next."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..core.errors import DelegationSetupError
from ..core.wording import counted
from ..execute.compare import Tolerance, agree
from ..execute.graphs.method import method_of
from ..execute.layouts import dtype_name, is_float_tensor
from .data import interleaved
from .example import Inputs
from .model import Method, Model, State, in_eval_mode

_FORM = "state={1: 1} feeds output 1 back as input 1"


def checked_state(state: object, example: Inputs) -> State:
    pairs: Any = list(state.items()) if isinstance(state, Mapping) else [(None, None)]
    if not all(type(index) is int and index >= 0 for pair in pairs for index in pair):
        raise DelegationSetupError(
            f"state must be a dict of positions, not {state!r:.80}. For example, {_FORM}."
        )
    for position, _ in pairs:
        if position >= len(example.leaves) or not isinstance(example.leaves[position], Tensor):
            raise DelegationSetupError(
                f"state names input {position}, which is no tensor of the example. That has "
                f"{counted(len(example.leaves), 'input')}, counted from 0 through any nesting."
            )
    return dict(pairs)


def outputs_of(model: Callable[..., Any], sample: Inputs) -> list[Any] | None:
    """None if the model fails. A later stage says why, and better."""
    with suppress(Exception), torch.no_grad():
        return tree_leaves(sample.pass_to(model))
    return None


def next_state(state: State, sample: Inputs, outputs: Sequence[Any]) -> dict[int, Tensor]:
    """The values of the state's inputs in the call after this one."""
    values = {}
    for given, returned in state.items():
        if returned >= len(outputs):
            raise DelegationSetupError(
                f"state names output {returned}, and the model returns "
                f"{counted(len(outputs), 'output')}, counted from 0 through any nesting."
            )
        before, after = sample.leaves[given], outputs[returned]
        if _kind(before) != _kind(after):
            raise DelegationSetupError(
                f"state feeds output {returned}, {_kind(after)}, back as input {given}, "
                f"{_kind(before)}. They must be alike. The input comes first: {_FORM}."
            )
        if not after.isfinite().all():
            raise DelegationSetupError(
                f"The state in output {returned} became NaN or infinite as the float model was "
                "fed its own state. No scale can hold that. Use trained weights and real frames."
            )
        values[given] = after.detach().clone()
    return values


def _kind(value: object) -> str:
    if not isinstance(value, Tensor):
        return "which is no tensor"
    return f"{dtype_name(value.dtype)} of shape {tuple(value.shape)}"


def with_values(sample: Inputs, values: Mapping[int, Tensor]) -> Inputs:
    """The sample with these inputs replaced. They keep their dim order, which views rely on."""
    leaves = [
        torch.empty_like(leaf).copy_(values[position]) if position in values else leaf
        for position, leaf in enumerate(sample.leaves)
    ]
    return Inputs(tuple(leaves), sample.structure)


@dataclass(frozen=True)
class WithState:
    """Frames, each with the state that the frames before it have left."""

    frames: Iterable[Inputs]
    states: Sequence[Mapping[int, Tensor]]

    def __iter__(self) -> Iterator[Inputs]:
        return map(with_values, self.frames, self.states)


# Find the state that the data shows.

_MOST_STEPS = 8
_LEAST_STEPS = 2
_CLOSE = Tolerance(share_of_peak=1e-4)


def may_have_state(example: Inputs) -> bool:
    """A model with state takes at least a frame and a float state."""
    return len(example.tensors) > 1 and any(each.is_floating_point() for each in example.tensors)


def state_shown_by(model: Callable[..., Any], samples: Iterable[Inputs]) -> State:
    """The inputs that, in at least half of the first samples, hold an output of the one before."""
    steps = list(pairwise(islice(samples, _MOST_STEPS + 1)))
    seen: dict[tuple[int, int], int] = {}
    for number, (sample, following) in enumerate(steps):
        if (number > _LEAST_STEPS and not seen) or not (outputs := outputs_of(model, sample)):
            return {}
        for given, (before, after) in enumerate(zip(sample.leaves, following.leaves, strict=True)):
            for returned, output in enumerate(outputs):
                # An input that never changes shows nothing.
                if is_same(output, after) and not is_same(before, after):
                    seen[given, returned] = seen.get((given, returned), 0) + 1
    least = max(_LEAST_STEPS, len(steps) / 2)
    # A recurrent layer's result can equal its state. By custom the state is the later output.
    return dict(sorted(pair for pair, count in seen.items() if count >= least))


def is_same(one: object, other: object) -> bool:
    """Whether two float tensors are equal but for rounding."""
    return is_float_tensor(one) and _kind(one) == _kind(other) and agree(one, other, _CLOSE)


# State that the firmware feeds back: put it into the data, or find it there.


def with_state(model: Model) -> Model:
    """The model with the state in each sample, or with the state that its data shows."""
    model = model.with_each_method(lambda m: with_inferred_state(m, m.calibration or m.evaluation))
    methods = model.methods
    if not any(map(_is_fed_back, methods.values())):
        return model
    # One call would show the quantizer no state but the first.
    steps = {name: each.calibration or each.example_steps() for name, each in methods.items()}
    calibration = evaluation = _with_states(model, steps)
    if any(each.evaluation for each in methods.values()):
        evaluation = _with_states(model, {n: m.evaluation or steps[n] for n, m in methods.items()})
    calibrates = model.recipe.lower is None and model.program is None

    def with_its_states(method: Method) -> Method:
        if _is_fed_back(method) and (method.calibration or calibrates):
            method = replace(method, calibration=calibration[method.name])
        if _is_fed_back(method) and method.evaluation:
            method = replace(method, evaluation=evaluation[method.name])
        return method

    return model.with_each_method(with_its_states)


def _is_fed_back(method: Method) -> bool:
    return bool(method.state) and not method.state_is_inferred


def with_inferred_state(method: Method, data: Iterable[Inputs] | None) -> Method:
    if method.state is not None or data is None or not may_have_state(method.example):
        return method
    state = state_shown_by(in_eval_mode(method.module), data)
    return replace(method, state=state, state_is_inferred=True) if state else method


def _with_states(model: Model, frames: Mapping[str, Iterable[Inputs]]) -> dict[str, WithState]:
    """Run the float model over the frames, from the example's state on."""
    module, methods = in_eval_mode(model.module), model.methods
    # The methods all share the one copy, and so its buffers.
    modules = {n: method_of(module, n) if m.label else module for n, m in methods.items()}
    states: dict[str, list[Mapping[int, Tensor]]] = {
        name: [{n: each.example.leaves[n] for n in each.state or ()} if _is_fed_back(each) else {}]
        for name, each in methods.items()
    }
    for name, frame in interleaved(frames):
        state, sample = states[name][-1], with_values(frame, states[name][-1])
        outputs = outputs_of(modules[name], sample)
        if outputs is not None and state:
            state = next_state(methods[name].state or {}, sample, outputs)
        states[name].append(state)
    return {name: WithState(frames[name], states[name]) for name in methods}
