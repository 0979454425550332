"""State that the firmware keeps: outputs of one call that are inputs of the next."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..errors import DelegationSetupError
from ..wording import counted
from .example import Inputs, dtype_name

# By the position of an input, that of the output which it takes. Nested tensors count one by one.
State = Mapping[int, int]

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
_CLOSE = 1e-4


def may_have_state(example: Inputs) -> bool:
    """It takes a frame and a state."""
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
    if not (isinstance(one, Tensor) and isinstance(other, Tensor) and one.is_floating_point()):
        return False
    return _kind(one) == _kind(other) and torch.allclose(
        one, other, rtol=0, atol=_CLOSE * float(one.abs().max()) if one.numel() else 0
    )
