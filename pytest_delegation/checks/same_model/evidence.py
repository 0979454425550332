"""Tell exactly whether a finished program is of this model: by a digest, its bytes or weights."""

import platform
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from ...backends.on_host import integer_weights
from ...build.cache.fingerprint import digest
from ...build.export import export_module
from ...build.finished import open_program
from ...build.producers import FileBuild
from ...build.quantize import constant_key
from ...core.errors import Uncacheable
from ...core.findings import AgainstModel, Place
from ...execute.graphs.exported import all_nodes, called_op, short_name, updated_buffers
from ...execute.graphs.method import own_name
from ...execute.graphs.quantization import Originals
from ...execute.graphs.runnable import RunnableGraph
from ...execute.graphs.sources import place_of
from ...execute.program import ModelDigest
from ...model.model import Method, Model, Recipe, in_eval_mode
from ...upstream.blame import is_our_bug
from ...upstream.global_state import seed_all
from ..accuracy.unrounded import constant_values


def model_digest(model: Model) -> ModelDigest | None:
    """None for a model that cannot be exported in the one way that all digests share."""
    methods = model.in_layout("contiguous").methods
    try:
        programs = {name: _exported(methods[name]) for name in sorted(methods)}
    except Exception as error:
        if is_our_bug(error):
            raise
        return None
    names = model.buffer_names
    state = {own_name(name, names) for each in programs.values() for name in updated_buffers(each)}
    try:
        sha256 = digest({name: _described(each, state, names) for name, each in programs.items()})
    except Uncacheable:
        return None
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return ModelDigest(sha256, f"torch {torch.__version__}, {cpu}")


def _exported(method: Method) -> ExportedProgram:
    # Lazy layers draw their weights here.
    seed_all()
    static = replace(method, dynamic_dims=())
    return export_module(in_eval_mode(method.module), static, Recipe(strict=False))


def _described(program: ExportedProgram, state: set[str], names: list[str]) -> Iterator[object]:
    values = {**program.state_dict, **program.constants}
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    known: dict[Node, str] = {}
    inputs = calls = 0
    for node in all_nodes(program):
        target = targets.get(node.name) if node.graph is program.graph else None
        if node.op == "placeholder" and target:
            # A buffer that the model updates holds whatever its last call has left.
            name = own_name(target, names)
            known[node] = name if name in state else digest(values[target])
        elif node.op == "placeholder":
            known[node], inputs = f"input {inputs}", inputs + 1
        else:
            known[node], calls = f"call {calls}", calls + 1
            yield node.op, called_op(node), map_arg((node.args, node.kwargs), known.__getitem__)


# Tell exactly whether a finished program was made from this model, where that can be told.


class Evidence(NamedTuple):
    # None if only the weights are known to be up to date, and not the biases or the ops.
    known_by: Literal["digest", "bytes", "weights"] | None
    is_up_to_date: bool
    stale_layer: Place | None = None


def exact_evidence(build: FileBuild) -> Evidence | None:
    program, model, references = build.program, build.model, build.quantized
    if (recorded := program.made_from) and (own := model_digest(model)):
        is_same = own.sha256 == recorded.sha256
        if is_same or own.platform == recorded.platform:
            return Evidence("digest", is_same)
    lowered = build.call and build.call.lowered
    if lowered and not lowered.error:
        # Other bytes prove nothing, since they also change with the tools and with the machine.
        fresh = open_program(lowered.manager or lowered.edge)
        if (fresh.pte, tuple(fresh.ptds)) == (program.pte, tuple(program.ptds)):
            return Evidence("bytes", True)
    layers = [
        layer
        for name, each in model.methods.items()
        for layer in weights_of_layers(
            references[name].graph, each.example.leaves, references[name].originals
        )
    ]
    weights = compare_weights(map(torch.tensor, integer_weights(program, build.child)), layers)
    if weights.stale:
        return Evidence("weights", False, place_of(weights.stale, build.root))
    return Evidence(None, True) if weights.has_all else None


def with_evidence(verdict: AgainstModel, evidence: Evidence | None) -> AgainstModel:
    if evidence is None:
        return verdict
    verdict = replace(verdict, known_by=evidence.known_by, proves_little=False)
    if not evidence.is_up_to_date:
        # No `tolerance` makes it this model.
        return replace(verdict, matches=False, max_steps=None, stale_layer=evidence.stale_layer)
    # The file of a bundle has passed, layer by layer. Equal bytes may still be lowered wrongly.
    is_checked = evidence.known_by == "digest"
    return replace(verdict, matches=True, worst_samples=()) if is_checked else verdict


# Tell by its integer weights that a finished program was made from an older model. Calibration does
# not change weights, and a quantizer rounds each to the nearest integer. So a fresh program's
# weights are the model's, rounded at some scales. That can be decided exactly, and a single step of
# training undoes it. Weights that resemble no layer's prove nothing, since lowering also reorders
# weights and makes new ones.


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
    reference: RunnableGraph, leaves: Sequence[Any], originals: Originals
) -> Iterator[LayerWeights]:
    for node, rounded in constant_values(reference, leaves).items():
        op = next(iter(node.users))
        if short_name(op) in _LAYERS and op.args[1] is node and rounded.ndim > 1:
            exact = originals.constants.get(constant_key(rounded), rounded)
            yield LayerWeights(op, _by_channels(exact), _by_channels(rounded))


class Comparison(NamedTuple):
    # The first layer whose weights the program holds in an older version.
    stale: Node | None
    # Whether the program holds the weights of each layer that is large enough to be recognized.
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
    # Bellman-Ford solves the difference constraints, low <= output - input <= high.
    outputs, inputs = low.new_zeros(len(low), 1), low.new_zeros(1, low.shape[1])
    for _ in range(min(low.shape) + 2):
        outputs = outputs.minimum((inputs + high).amin(1, keepdim=True))
        needed = (outputs - low).amin(0, keepdim=True)
        if (inputs <= needed).all():
            return True
        inputs = inputs.minimum(needed)
    return False
