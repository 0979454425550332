"""Tell by its integer weights that a finished program was made from an older model.

Calibration does not change weights, and a quantizer rounds each to the nearest integer. So a fresh
program's weights are the model's, rounded at some scales. That can be decided exactly, and a single
step of training undoes it. Weights that resemble no layer's prove nothing, since lowering also
reorders weights and makes new ones.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..graphs.exported import short_name
from ..graphs.run import Program
from ..numerics.quantization import Originals
from .constants import key_of
from .unrounded import constant_values

_LAYERS = ("conv1d", "conv2d", "linear")
# Two blocks of weights resemble each other if at most this share of their signs differs,
_MOST_OTHER_SIGNS = 1 / 10
# and they have this many weights of each sign. A blur or a pool has only positive ones.
_LEAST_OF_EACH_SIGN = 24
# The signs of about this many weights of each output channel are compared.
_COMPARED_SIGNS = 256
# The search for scales takes a round for each output channel, so they are judged in groups.
_MOST_CHANNELS = 64
# Half a step, and what float32 can add when it folds a batch norm and divides by the scale.
_ROUNDING = 0.501


@dataclass(frozen=True)
class LayerWeights:
    """The tensors are by output channel, input channel and position in the kernel."""

    op: Node
    exact: Tensor
    # A quantizer that the check was given may round in a way of its own.
    rounded: Tensor


def weights_of_layers(
    twin: Program, leaves: Sequence[Any], originals: Originals
) -> Iterator[LayerWeights]:
    for node, rounded in constant_values(twin, leaves).items():
        op = next(iter(node.users))
        if short_name(op) in _LAYERS and op.args[1] is node and rounded.ndim > 1:
            exact = originals.constants.get(key_of(rounded), rounded)
            yield LayerWeights(op, _by_channels(exact), _by_channels(rounded))


class Comparison(NamedTuple):
    # The first layer whose weights the program holds in an older version.
    stale: Node | None
    # Whether it holds those of each layer that is large enough to be recognized.
    has_all: bool


def compare_weights(blocks: Iterable[Tensor], layers: Sequence[LayerWeights]) -> Comparison:
    """Each of `blocks` has a program's integers for some output channels of one layer."""
    found = set()
    for block in (part for each in blocks for part in _by_channels(each).split(_MOST_CHANNELS)):
        alike = [(each, rows) for each in layers for rows in _rows_like(block, each.exact)]
        same = {
            each.op
            for each, rows in alike
            if any(is_a_rounding(block, own[rows]) for own in (each.exact, each.rounded))
        }
        if alike and not same:
            return Comparison(alike[0][0].op, has_all=False)
        found |= same
    large = {each.op for each in layers if each.exact.numel() >= _COMPARED_SIGNS}
    return Comparison(None, has_all=bool(large) and large <= found)


def _by_channels(weights: Tensor) -> Tensor:
    return weights.reshape(*weights.shape[:2], -1)


def _rows_like(block: Tensor, weights: Tensor) -> list[slice]:
    """The runs of output channels in `weights` that resemble the block."""
    count = len(block)
    if block.shape[1:] != weights.shape[1:] or count > len(weights):
        return []
    every = max(1, block[0].numel() // _COMPARED_SIGNS)
    ours, theirs = (each.flatten(1)[:, ::every].sign().float() for each in (block, weights))
    if min((ours > 0).sum(), (ours < 0).sum()) < _LEAST_OF_EACH_SIGN:
        return []
    rows, starts = torch.arange(count)[:, None], torch.arange(len(weights) - count + 1)
    # A sign that differs counts -1 in the place of 1.
    agreement = (ours @ theirs.T)[rows, rows + starts].sum(0) / ours.abs().sum()
    alike = starts[agreement >= 1 - 2 * _MOST_OTHER_SIGNS]
    return [slice(start, start + count) for start in alike.tolist()]


def is_a_rounding(integers: Tensor, weights: Tensor) -> bool:
    """Whether scales exist at which `weights` round to `integers`.

    A weight's scale is the product of one for its output channel and one for its input channel.
    That covers one scale per tensor or per channel, any number of bits, and equalized channels.
    """
    if ((integers != 0) & (integers.sign() != weights.sign())).any():
        return False
    # The bounds that each weight sets on the logarithm of its scale.
    logarithms, sizes = weights.double().abs().log(), integers.double().abs()
    may_be_clipped = (sizes > 0) & ((integers == integers.max()) | (integers == integers.min()))
    low = (logarithms - (sizes + _ROUNDING).log()).masked_fill(may_be_clipped, -torch.inf).amax(2)
    high = (logarithms - (sizes - _ROUNDING).log()).masked_fill(sizes == 0, torch.inf).amin(2)
    # These are difference constraints, low <= output - input <= high. Bellman-Ford solves them.
    outputs, inputs = low.new_zeros(len(low), 1), low.new_zeros(1, low.shape[1])
    for _ in range(min(low.shape) + 2):
        outputs = outputs.minimum((inputs + high).amin(1, keepdim=True))
        needed = (outputs - low).amin(0, keepdim=True)
        if (inputs <= needed).all():
            return True
        inputs = inputs.minimum(needed)
    return False
