"""What rounding costs the weights and other constants. Converting discards their float values."""

from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from ..findings import LayerLoss
from ..graphs.exported import schema_of
from ..graphs.sources import place_of
from ..numerics.sqnr import sqnr
from .ranges import Span

# The name of a node, and the position of one of its tensor arguments.
Use = tuple[str, int]


def constants_of(module: GraphModule) -> dict[Use, Tensor]:
    """Converting keeps the names of the nodes that compute, so a use is the same after it."""
    values: dict[Node, Any] = {}
    uses = {}
    for node in module.graph.nodes:
        sources = node.all_input_nodes
        if node.op == "get_attr":
            values[node] = attrgetter(node.target)(module)
        elif node.op == "call_module" and sources and sources[0] in values:
            # An observer passes its input on.
            values[node] = values[sources[0]]
        elif _is_pure(node) and all(source in values for source in sources):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            with torch.no_grad():
                values[node] = node.target(*args, **kwargs)
        elif node.op == "call_function":
            for position, source in enumerate(sources):
                value = values.get(source)
                if isinstance(value, Tensor) and value.is_floating_point():
                    uses[node.name, position] = value.detach()
    return uses


def constant_losses(
    before: Mapping[Use, Tensor], converted: GraphModule, root: Path
) -> list[LayerLoss]:
    nodes = {node.name: node for node in converted.graph.nodes}
    losses = []
    for use, rounded in constants_of(converted).items():
        exact = before.get(use)
        # A bias is added to a far larger sum, so its own error says little.
        is_bias = use[1] > 1
        if exact is not None and not is_bias and not torch.equal(exact, rounded):
            place = place_of(nodes[use[0]], root)
            losses.append(
                LayerLoss(**vars(place), sqnr_db=sqnr(exact, rounded), cause=_cause(exact, rounded))
            )
    return sorted(losses, key=lambda loss: loss.sqnr_db)


def _is_pure(node: Node) -> bool:
    schema = schema_of(node)
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return bool(schema) and not schema.is_mutable and not is_random


def _cause(exact: Tensor, rounded: Tensor) -> str:
    span = Span.of(exact)
    if not span.width:
        if not rounded.any():
            return (
                f"Its constant {span.low:.3g} rounds to zero. Use a larger one, or fold it into "
                "the weights of a layer beside it."
            )
        return f"Its constant {span.low:.3g} rounds to {Span.of(rounded).low:.3g}."
    lost = float(((rounded == 0) & (exact != 0)).sum() / (exact != 0).sum())
    return (
        f"The loss is in its weights, which span {span}: {100 * lost:.0f} % of them round to zero."
    )
