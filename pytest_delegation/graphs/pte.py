"""Read a serialized program: its dataflow and kernels."""

from typing import Any

from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.tensor import get_scalar_type

from ..records.result import CpuOp
from .dataflow import VIEW, FlowNode, op_node
from .flatc import flatc_found
from .placement import Placement, Step, role_on
from .pte_interface import tensor_of


def unbundled(data: bytes) -> bytes:
    """The `.pte` inside a `.bpte`, which wraps it together with test inputs."""
    from executorch.devtools.bundled_program import serialize

    with flatc_found():
        program = bytes(serialize.deserialize_from_flatbuffer_to_bundled_program(data).program)
    # flatc reads on past the end of a truncated file.
    if not program or program not in data:
        raise ValueError("the bundle ends inside its program")
    return program


def deserialize(data: bytes) -> Any:
    with flatc_found():
        return deserialize_pte_binary(data).program


def kernels(program: Any) -> tuple[str, ...]:
    """The CPU kernels that the firmware must link, named as its build wants them."""
    names = {_kernel(op) for plan in program.execution_plan for op in plan.operators}
    return tuple(sorted(names))


def computing_plans(program: Any) -> list[Any]:
    """All methods but those that return a constant, such as an input's scale."""
    return [
        plan
        for plan in program.execution_plan
        if plan.inputs or any(chain.instructions for chain in plan.chains)
    ]


def read_plan(plan: Any, target: Placement) -> list[FlowNode]:
    reader = _Reader(plan, target)
    for index in plan.inputs:
        reader.add(FlowNode("input", is_float=is_float(plan.values[index].val)), [index])
    for chain in plan.chains:
        for instruction in chain.instructions:
            reader.read(instruction.instr_args)
    outputs = (
        FlowNode("output", reader.writers([index]), is_float=is_float(plan.values[index].val))
        for index in plan.outputs
    )
    return [*reader.flow, *outputs]


def is_float(value: Any) -> bool:
    return isinstance(value, schema.Tensor) and get_scalar_type(value.scalar_type).is_floating_point


def _kernel(operator: Any) -> str:
    return f"{operator.name}.{operator.overload}".rstrip(".")


class _Reader:
    def __init__(self, plan: Any, target: Placement) -> None:
        self.flow: list[FlowNode] = []
        self._plan = plan
        self._target = target
        self._writer: dict[object, FlowNode] = {}

    def add(self, node: FlowNode, written: list[int]) -> None:
        self.flow.append(node)
        for index in written:
            self._writer[index] = self._writer[self._address(index)] = node

    def writers(self, indices: list[int]) -> list[FlowNode]:
        # A view has no instruction that writes it, so its writer is found by address.
        return [
            self._writer.get(index) or self._writer.get(self._address(index)) or FlowNode("inner")
            for index in indices
        ]

    def read(self, call: Any) -> None:
        if isinstance(call, schema.KernelCall):
            self._read_kernel(call)
        elif isinstance(call, schema.DelegateCall):
            self._read_delegate(call)
        elif isinstance(call, schema.MoveCall):
            self.add(FlowNode("inner", self.writers([call.move_from])), [call.move_to])
        elif isinstance(call, schema.JumpFalseCall) and self._is_a_test(call.cond_value_index):
            branch = CpuOp(op="higher_order.cond")
            self.add(FlowNode("op", self.writers([call.cond_value_index]), branch), [])

    def _read_kernel(self, call: Any) -> None:
        name = _kernel(self._plan.operators[call.op_index]).replace("::", ".")
        if is_alias := name.startswith("executorch_prim.et_view"):
            name = VIEW
        written = self._expanded(call.args[-1:])
        read = [index for index in self._expanded(call.args) if index not in written]
        values = (self._plan.values[index].val for index in (*read, *written))
        role = role_on(self._target, Step(name, [*filter(None, map(tensor_of, values))], is_alias))
        self.add(op_node(CpuOp(op=name), self.writers(read), role), written)

    def _read_delegate(self, call: Any) -> None:
        delegate = self._plan.delegates[call.delegate_index]
        # Inputs come first, and nothing marks where the outputs begin.
        written = [index for index in call.args[1:] if index not in self._writer]
        inputs = self.writers([index for index in call.args if index not in written])
        node = FlowNode("delegate", inputs)
        if reason := self._target.why_foreign(delegate.id, delegate.compile_specs):
            node = FlowNode("op", inputs, CpuOp(op=f"delegate.{delegate.id}", reason=reason))
        self.add(node, written)

    def _is_a_test(self, index: int) -> bool:
        """The jump over a `cond`'s other branch tests a constant, and is no op of its own."""
        return index in self._writer or not isinstance(self._plan.values[index].val, schema.Bool)

    def _expanded(self, indices: list[int]) -> list[int]:
        expanded = []
        for index in indices:
            value = self._plan.values[index].val
            is_list = isinstance(value, schema.TensorList | schema.OptionalTensorList)
            expanded += [item for item in value.items if item >= 0] if is_list else [index]
        return expanded

    def _address(self, index: int) -> object:
        place = getattr(self._plan.values[index].val, "allocation_info", None)
        return (place.memory_id, place.memory_offset) if place else index
