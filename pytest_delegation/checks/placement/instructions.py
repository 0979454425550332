"""Read the dataflow of one method of a serialized program. This is what the device will run."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from executorch.exir import schema
from executorch.exir.dialects.edge.op.api import to_variant
from torch.export import ExportedProgram
from torch.fx import Node
from torchgen.model import SchemaKind

from ...backends.roles import Operand, Placement, Step, checks_of, delegate_in, role_on
from ...core.findings import CpuOp, Place, ProgramTensor, op_family
from ...execute import pte
from ...execute.graphs.exported import (
    CALL_DELEGATE,
    called_op,
    calls_in_order,
    delegate_of,
    is_dequantize,
    is_quantize,
    op_name,
    schema_of,
    short_name,
    state_conversions,
    user_inputs,
    user_outputs,
)
from ...execute.graphs.sources import called_function, place_of
from ...execute.pte import tensor_of
from .dataflow import VIEW, FlowNode, Kind, op_node
from .graph import contents_of, describe_op

_DYNAMIC_VIEW = "executorch_prim.et_view"
_WRITE_BACK = "aten.copy_"


class KernelCall(NamedTuple):
    op: CpuOp
    # The kernel's name in the runtime.
    kernel: str
    plan: Any
    instruction: Any


class MethodFlow(NamedTuple):
    flow: list[FlowNode]
    kernel_calls: list[KernelCall]


def read_method(
    program: Any, plan: Any, target: Placement, origins: Origins, named_data: Mapping[str, bytes]
) -> MethodFlow:
    reader = _Reader(program, plan, target, origins, named_data)
    reader.read()
    return MethodFlow(reader.flow, reader.kernel_calls)


class _Reader:
    def __init__(
        self,
        program: Any,
        plan: Any,
        target: Placement,
        origins: Origins,
        named_data: Mapping[str, bytes],
    ) -> None:
        self._named_data = named_data
        self.flow: list[FlowNode] = []
        self.kernel_calls: list[KernelCall] = []
        self._program, self._plan, self._target, self._origins = program, plan, target, origins
        self._calls = pte.instructions(plan)
        self._names = pte.names_at_the_boundary(plan)
        self._writer: dict[int, FlowNode] = {}
        # The value that was last written to each stretch of planned memory.
        self._occupant: dict[object, int] = {}
        self._was_read: set[int] = set()
        self._delegates = 0
        # For each `cond` that is being read: where it ends, and the values from before it.
        self._branches: list[tuple[int, set[int]]] = []

    def read(self) -> None:
        for index in self._plan.inputs:
            self._add(self._boundary("input", index, []), [index])
        for position, call in enumerate(self._calls):
            self._branches = [each for each in self._branches if position < each[0]]
            if isinstance(call, schema.KernelCall):
                self._read_kernel(call)
            elif isinstance(call, schema.DelegateCall):
                self._read_delegate(call, later=self._calls[position + 1 :])
            elif isinstance(call, schema.MoveCall):
                self._add(_across_a_branch(self._writers([call.move_from])), [call.move_to])
            elif isinstance(call, schema.JumpFalseCall) and self._is_a_test(call.cond_value_index):
                self._read_cond(call)
        self._branches = []
        for index in self._plan.outputs:
            self._add(self._boundary("output", index, self._writers([index])), [])

    def _boundary(self, kind: Kind, index: int, inputs: list[FlowNode]) -> FlowNode:
        tensor = self._tensor(index)
        detail = str(tensor.shape) if tensor else ""
        return FlowNode(kind, inputs, detail=detail, is_float=pte.is_float(self._value(index)))

    def _add(self, node: FlowNode, written: list[int]) -> None:
        self.flow.append(node)
        for index in written:
            self._writer[index] = node
            if memory := self._memory_of(index):
                self._occupant[memory] = index

    def _writers(self, indices: list[int]) -> list[FlowNode]:
        for index in indices:
            if (base := self._base_of(index)) is not None:
                self._read_view(base, index)
        self._was_read.update(indices)
        return [self._writer_of(index) for index in indices]

    def _writer_of(self, index: int) -> FlowNode:
        writer = self._writer.get(index) or FlowNode("inner")
        if self._branches and index in self._branches[-1][1]:
            self._add(writer := _across_a_branch([writer]), [])
        return writer

    def _read_cond(self, jump: Any) -> None:
        condition = self._writers([jump.cond_value_index])
        self._add(FlowNode("op", condition, self._origins.control_flow()), [])
        # The first branch ends in a jump over the second.
        end = jump.destination_instruction
        if 0 < end <= len(self._calls) and isinstance(self._calls[end - 1], schema.JumpFalseCall):
            end = self._calls[end - 1].destination_instruction
        self._branches.append((end, set(self._writer)))

    def _base_of(self, index: int) -> int | None:
        """A static view has no instruction. It is a new value in the memory of an earlier one."""
        return None if index in self._writer else self._occupant.get(self._memory_of(index))

    def _read_view(self, base: int, view: int) -> None:
        step = Step(VIEW, self._tensors([base, view]), is_alias=True)
        role = role_on(self._target, step)
        node = op_node(self._origins.view(step.tensors[-1].shape), self._writers([base]), role)
        if node.kind == "op" and not role.fault:
            node.kind = "view"
        self.flow.append(node)
        self._writer[view] = node

    def _read_kernel(self, call: Any) -> None:
        name, arguments = pte.op_of(self._plan, call), call.args[:-1]
        written = pte.expanded(self._plan, call.args[-1:])
        read = [index for index in pte.expanded(self._plan, arguments) if index not in written]
        is_alias = name.startswith(_DYNAMIC_VIEW)
        step = Step(
            VIEW if is_alias else name,
            self._tensors([*read, *written]),
            is_alias,
            arguments=[self._plain(index) for index in arguments],
            constants={
                position: data
                for position, index in enumerate(arguments)
                if (data := pte.constant_bytes(self._program, self._value(index))) is not None
            },
        )
        op = self._origins.view(step.tensors[-1].shape) if is_alias else self._origins.op(name)
        # Serializing adds this copy to keep a buffer's next value. It is no op of the model.
        if name == _WRITE_BACK:
            node = FlowNode("inner", self._writers(read))
        else:
            node = op_node(op, self._writers(read), role_on(self._target, step))
        self._add(node, written)
        if not (is_alias or step.is_about_sizes):
            kernel = pte.kernel_name(self._plan.operators[call.op_index])
            self.kernel_calls.append(KernelCall(op, kernel, self._plan, call))

    def _read_delegate(self, call: Any, later: Sequence[Any]) -> None:
        delegate = delegate_in(self._program, self._plan.delegates[call.delegate_index])
        op, origin = CpuOp(op=f"delegate.{delegate.backend_id}"), self._origins.delegate()
        split = origin.input_count if origin else self._count_inputs(call.args, later)
        inputs = self._writers(call.args[:split])
        if reason := self._target.why_foreign(delegate.backend_id, delegate.compile_specs):
            self._add(FlowNode("op", inputs, replace(op, reason=reason)), call.args[split:])
            return
        operands, known = [], origin.operands if origin else {}
        for position, index in enumerate(call.args):
            side = f"input {position}" if position < split else f"output {position - split}"
            name = self._names.get(index, f"{side} of delegate {self._delegates}")
            place, is_read_inside = known.get(position, (Place(op=op.op), False))
            tensor = self._tensor(index)
            operands.append(
                Operand(tensor=tensor, name=name, place=place, is_read_inside=is_read_inside)
            )
        self._delegates += 1
        faults = checks_of(self._target).faults_of_call(
            delegate, operands[:split], operands[split:], self._named_data
        )
        detail = origin.contents if origin else ""
        self._add(FlowNode("delegate", inputs, detail=detail, faults=faults), call.args[split:])

    def _count_inputs(self, args: Sequence[int], later: Sequence[Any]) -> int:
        """Nothing marks where a call's outputs begin. They are new values, numbered in a row."""
        used = [index for call in later for index in pte.values_used_by(call)]
        needed = {*pte.expanded(self._plan, used), *self._plan.outputs}

        def is_output(index: int) -> bool:
            if (base := self._base_of(index)) is None:
                return index not in self._writer and not self._is_a_placeholder(index)
            # The result is a view, or it gets the memory of a tensor that is no longer needed.
            is_alike = self._value(base).sizes == self._value(index).sizes
            return base in self._was_read and (index in needed or is_alike)

        count = len(args) - 1
        while count > 0 and args[count - 1] + 1 == args[count] and is_output(args[count - 1]):
            count -= 1
        return max(count, 0)

    def _is_a_placeholder(self, index: int) -> bool:
        """Weights and buffers are numbered before the method's inputs."""
        return index < max(self._plan.inputs, default=0)

    def _is_a_test(self, index: int) -> bool:
        """The jump over a `cond`'s other branch tests a constant, and is no op of its own."""
        return index in self._writer or not isinstance(self._value(index), schema.Bool)

    def _value(self, index: int) -> Any:
        return self._plan.values[index].val

    def _tensor(self, index: int) -> ProgramTensor | None:
        return tensor_of(self._value(index))

    def _tensors(self, indices: list[int]) -> list[ProgramTensor]:
        return [tensor for index in indices if (tensor := self._tensor(index))]

    def _plain(self, index: int) -> Any:
        value = self._value(index)
        if isinstance(value, schema.IntList):
            return [getattr(self._value(item), "int_val", None) for item in value.items]
        if isinstance(value, schema.Int | schema.Bool):
            return value.int_val if isinstance(value, schema.Int) else value.bool_val
        return tensor_of(value)

    def _memory_of(self, index: int) -> object:
        value = self._value(index)
        if not (place := getattr(value, "allocation_info", None)):
            return None
        return place.memory_id, place.memory_offset, value.scalar_type, math.prod(value.sizes)


def _across_a_branch(inputs: list[FlowNode]) -> FlowNode:
    """A value on its way into or out of a branch. A conversion beside it belongs to the `cond`."""
    return FlowNode("op", inputs)


# Where the instructions of a `.pte` came from. Only the graph that was serialized knows that.
# The emitter writes them in the order of the graph, so each op's calls are matched up in turn.

_PLANNED_VIEW = "executorch.exir.memory.view"
_CONTROL_FLOW = "higher_order."


@dataclass(frozen=True)
class DelegateOrigin:
    contents: str
    input_count: int
    # By position among the call's inputs and outputs: the op, and whether the delegate reads it.
    operands: dict[int, tuple[Place, bool]]


class Origins:
    """The source of one method's instructions. Without a graph, it knows only their names."""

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
