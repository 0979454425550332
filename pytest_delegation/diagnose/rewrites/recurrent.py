"""Recurrent layers and cells, which the quantizer may not look into."""

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ...execute.graphs.exported import short_name
from ..ops import Op
from .registry import rewrite

_KINDS = ("rnn_tanh", "rnn_relu", "gru", "lstm")


def recurrent_step(
    kind: str, x: torch.Tensor, state: list[torch.Tensor], weights: list[torch.Tensor]
) -> list[torch.Tensor]:
    from_input, from_state = F.linear(x, *weights[::2]), F.linear(state[0], *weights[1::2])
    if kind == "gru":
        inputs, states = from_input.chunk(3, -1), from_state.chunk(3, -1)
        reset, keep = (inputs[0] + states[0]).sigmoid(), (inputs[1] + states[1]).sigmoid()
        new = (inputs[2] + reset * states[2]).tanh()
        return [new + keep * (state[0] - new)]
    total = from_input + from_state
    if kind == "lstm":
        admit, keep, new, show = total.chunk(4, -1)
        cell = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
        return [show.sigmoid() * cell.tanh(), cell]
    return [total.tanh() if kind == "rnn_tanh" else total.clamp(min=0)]


def recurrent_cell(
    kind: str, x: torch.Tensor, start: object, weights: list[torch.Tensor]
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    state = recurrent_step(kind, x, as_state(start, x.shape[:1], weights), weights)
    return tuple(state) if kind == "lstm" else state[0]


def as_state(
    start: object, shape: tuple[int, ...], weights: list[torch.Tensor]
) -> list[torch.Tensor]:
    if isinstance(start, list | tuple):
        return list(start)
    zeros = torch.full((*shape, weights[1].shape[1]), 0.0)
    return [start] if isinstance(start, torch.Tensor) else [zeros, zeros]


def recurrent_layers(
    kind: str, x: torch.Tensor, start: object, weights: list[torch.Tensor], layers: int, time: int
) -> tuple[torch.Tensor, object]:
    starts = as_state(start, (layers, x.shape[1 - time]), weights)
    each = len(weights) // layers
    steps, ends = list(x.unbind(time)), []
    for layer in range(layers):
        state = [part[layer] for part in starts]
        for n, step in enumerate(steps):
            state = recurrent_step(kind, step, state, weights[layer * each : (layer + 1) * each])
            steps[n] = state[0]
        ends.append(state)
    last = tuple(torch.stack(parts) for parts in zip(*ends, strict=True))
    return torch.stack(steps, time), last if kind == "lstm" else last[0]


def _start(op: Op) -> str:
    """The code for the first state. Without one, the layer makes a state of zeros itself."""
    parts: list[Node] = tree_leaves(op["hx"])
    return "None" if all(short_name(part) == "zeros" for part in parts) else "hx"


@rewrite("from Linear layers", *_KINDS)
def layers_from_linear(op: Op) -> str | None:
    plain_count = op["num_layers"] * (4 if op["has_biases"] else 2)
    # Other counts belong to both directions, or to an LSTM with a projection.
    if len(op["params"]) != plain_count or "batch_sizes" in op.tensors:
        return None
    sizes = f"layers={op['num_layers']}, time={int(op['batch_first'])}"
    return f"recurrent_layers({op.name!r}, x, {_start(op)}, params, {sizes})"


@rewrite("from Linear layers", *(f"{kind}_cell" for kind in _KINDS))
def cell_from_linear(op: Op) -> str:
    weights = ", ".join(name for name in ("w_ih", "w_hh", "b_ih", "b_hh") if name in op.tensors)
    return f"recurrent_cell({op.name.removesuffix('_cell')!r}, x, {_start(op)}, [{weights}])"
