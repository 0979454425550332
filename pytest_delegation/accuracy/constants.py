"""Keep what converting discards: the float values of the constants, and the observers' floors."""

import hashlib
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from ..graphs.exported import schema_of
from ..numerics.quantization import Originals

# The name of a node, and the position of one of its tensor arguments.
Use = tuple[str, int]


class BeforeConverting:
    def __init__(self, prepared: GraphModule) -> None:
        self._constants = _constants_of(prepared)
        floors = (getattr(module, "eps", None) for module in prepared.modules())
        self.floors = frozenset(float(floor) for floor in floors if isinstance(floor, Tensor))

    def originals(self, converted: GraphModule) -> Originals:
        """Call it before lowering, which changes the tensors that it shares with `converted`."""
        constants = {
            key_of(rounded): exact.clone()
            for use, rounded in _constants_of(converted).items()
            if (exact := self._constants.get(use)) is not None
            and exact.shape == rounded.shape
            and not torch.equal(exact, rounded)
        }
        return Originals(constants, self.floors)


def key_of(rounded: Tensor) -> object:
    """Another export renames the nodes, so a constant is known by its values."""
    return rounded.shape, hashlib.sha256(rounded.detach().float().numpy().tobytes()).digest()


def _constants_of(module: GraphModule) -> dict[Use, Tensor]:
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


def _is_pure(node: Node) -> bool:
    schema = schema_of(node)
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return bool(schema) and not schema.is_mutable and not is_random
