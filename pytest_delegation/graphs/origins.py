"""Where the instructions of a `.pte` came from. Only the graph that was serialized knows that.

The emitter writes them in the order of the graph, so each op's calls are matched up in turn.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from executorch.exir.dialects.edge.op.api import to_variant
from torch.export import ExportedProgram
from torch.fx import Node
from torchgen.model import SchemaKind

from ..records.policy import op_family
from ..records.result import CpuOp, Place
from .dataflow import VIEW
from .exported import (
    called_op,
    is_dequantize,
    is_quantize,
    op_name,
    schema_of,
    short_name,
    user_inputs,
    user_outputs,
)
from .lowered import CALL_DELEGATE, calls_in_order, contents_of, delegate_of, describe_op
from .sources import called_function, place_of
from .state import state_conversions

_PLANNED_VIEW = "executorch.exir.memory.view"
_CONTROL_FLOW = "higher_order."


@dataclass(frozen=True)
class DelegateOrigin:
    contents: str
    input_count: int
    # By position among the call's inputs and outputs: the op, and whether the delegate reads it.
    operands: dict[int, tuple[Place, bool]]


class Origins:
    """For one method. Without a graph, as for a file, it knows nothing but the names."""

    def __init__(self, emitted: ExportedProgram | None, root: Path) -> None:
        self._ops: defaultdict[object, deque[CpuOp]] = defaultdict(deque)
        self._delegates: deque[DelegateOrigin] = deque()
        if emitted is None:
            return
        converted = state_conversions(emitted)
        for node in calls_in_order(emitted.graph_module):
            name = called_op(node)
            if name == CALL_DELEGATE:
                self._delegates.append(_delegate_origin(node, root))
            elif name == _PLANNED_VIEW:
                view = describe_op(node, VIEW, converted, root)
                self._ops[tuple(node.meta["spec"].shape)].append(view)
            elif name.startswith(_CONTROL_FLOW):
                self._ops[_CONTROL_FLOW].append(describe_op(node, name, converted, root))
            elif schema_of(node):
                op = describe_op(node, _name_before_serializing(node), converted, root)
                self._ops[op_family(name)].append(_as_added_copy(op, node, root) or op)

    def op(self, name: str) -> CpuOp:
        return self._next(op_family(name), name)

    def view(self, shape: Sequence[int]) -> CpuOp:
        """A static one has no instruction, so it goes by its shape."""
        return self._next(tuple(shape), VIEW)

    def control_flow(self) -> CpuOp:
        return self._next(_CONTROL_FLOW, "higher_order.cond")

    def delegate(self) -> DelegateOrigin | None:
        return self._delegates.popleft() if self._delegates else None

    def _next(self, key: object, name: str) -> CpuOp:
        return self._ops[key].popleft() if self._ops[key] else CpuOp(op=name)


def _name_before_serializing(node: Node) -> str:
    """`aten.mean.dim` for `aten.mean.out`."""
    if any(argument.is_out for argument in schema_of(node).arguments):
        # Upstream raises these for an op whose two forms do not match.
        with suppress(AssertionError, RuntimeError):
            return op_name(to_variant(node.target, SchemaKind.functional)._schema)
    return called_op(node)


def _as_added_copy(op: CpuOp, node: Node, root: Path) -> CpuOp | None:
    """Serializing puts a copy before some ops, and labels it like the op before that."""
    if short_name(node) != "_to_dim_order_copy" or called_function(node) == "to":
        return None
    is_cast = node.all_input_nodes[0].meta["val"].dtype != node.meta["val"].dtype
    user = next(iter(node.users), None)
    if is_cast or user is None or not schema_of(user):
        return None
    reason = (
        f"ExecuTorch adds this copy while serializing, since the kernel of "
        f"{op_family(called_op(user))} cannot take its input's dim order"
    )
    return CpuOp(**vars(replace(place_of(user, root), op=op.op)), reason=reason)


def _delegate_origin(call: Node, root: Path) -> DelegateOrigin:
    partition, input_count = delegate_of(call).original_module, len(call.args) - 1
    operands = {
        position: (place_of(_reader_of(node), root), True)
        for position, node in enumerate(user_inputs(partition))
    }
    for position, node in enumerate(user_outputs(partition), start=input_count):
        if isinstance(node, Node):
            operands[position] = place_of(_maker_of(node), root), len(node.users) > 1
    return DelegateOrigin(contents_of(partition), input_count, operands)


def _reader_of(node: Node) -> Node:
    """The first op that works on an input. Conversions have no line of the user's."""
    while node.users and (node.op == "placeholder" or is_quantize(node) or is_dequantize(node)):
        node = next(iter(node.users))
    return node


def _maker_of(node: Node) -> Node:
    while node.all_input_nodes and (
        is_quantize(node) or is_dequantize(node) or not schema_of(node)
    ):
        node = node.all_input_nodes[0]
    return node
