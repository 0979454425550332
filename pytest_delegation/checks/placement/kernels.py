"""Run each CPU op of a serialized program on its real kernel, which ExecuTorch's wheel has.

PyTorch computes an op in any dim order, so comparing numbers on the host does not show a kernel
that refuses one or ignores it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from executorch.exir import schema
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.tensor import get_scalar_type
from torch import Tensor

from ...backends.on_host import NOT_IN_THE_WHEEL
from ...backends.roles import described_orders
from ...backends.target import executorch_release
from ...core.errors import ToolError
from ...core.findings import DeviceFault, FaultKind
from ...execute import pte
from ...execute.child import Child
from ...execute.compare import Tolerance, agree
from ...execute.layouts import from_bytes, to_bytes
from ...execute.old_kernels import fault_in_release
from ...execute.pte import tensor_of
from ...execute.runtime import kernels_of_runtime, try_on_runtime
from ...upstream.blame import call_out
from ...upstream.export_script import flatc_found
from .dataflow import fault_of
from .instructions import KernelCall

# Kernels whose results are random, or whose arguments name a dim order or strides.
_NOT_COMPARED = (
    "aten::rand",
    "aten::native_dropout",
    "aten::empty",
    "aten::as_strided",
    "dim_order_ops::",
)


def faults_on_real_kernels(
    program: Any, calls: Sequence[KernelCall], missing: Sequence[str], child: Child
) -> list[DeviceFault]:
    calls = [
        c for c in calls if not c.kernel.startswith(NOT_IN_THE_WHEEL) and c.kernel not in missing
    ]
    if not calls:
        return []
    # The child lacks a kernel that the user's own code has loaded.
    in_child = child.call("The ExecuTorch runtime", kernels_of_runtime)
    faults = []
    # An unrolled loop makes the same call many times.
    known: dict[str, tuple[FaultKind, str] | None] = {}
    for op, name, plan, instruction in (call for call in calls if call.kernel in in_child):
        if old := fault_in_release(executorch_release(), program, plan, instruction):
            faults.append(fault_of(replace(op, method=plan.name), "kernel", old))
            continue
        trial = KernelTrial(program, plan, instruction)
        if (key := trial.signature()) not in known:
            known[key] = _problem(trial, name, child)
        if problem := known[key]:
            faults.append(fault_of(replace(op, method=plan.name), *problem))
    return faults


def _problem(trial: KernelTrial, name: str, child: Child) -> tuple[FaultKind, str] | None:
    outcome = trial.run(child, with_zeros=False)
    # A made-up integer can be an index that is out of range, which is not the program's fault.
    with_zeros = isinstance(outcome, Refusal) and trial.has_integer_inputs
    if with_zeros:
        outcome = trial.run(child, with_zeros=True)
    control = None
    if trial.unusual_orders and not name.startswith(_NOT_COMPARED):
        control = trial.run(child, with_zeros, row_major=True)
    orders = described_orders(trial.unusual_orders)
    if isinstance(outcome, Refusal):
        if trial.unusual_orders and not isinstance(control, Refusal):
            return "layout", f"the runtime's kernel refuses a tensor in {orders}: {outcome.text}"
        # The largest sizes of dynamic tensors need not fit together, which a real call's do.
        if not trial.is_dynamic:
            return "kernel", f"the runtime's kernel refuses this call: {outcome.text}"
    elif isinstance(control, list) and not all(map(_agree, outcome, control)):
        return "layout", f"the runtime's kernel computes wrong numbers for a tensor in {orders}"
    return None


def _agree(one: Tensor, other: Tensor) -> bool:
    if not (one.is_floating_point() or one.is_complex()):
        return agree(other, one)
    # A sum over another order of the same numbers rounds differently.
    error = 1e-3 if one.element_size() > 2 else 5e-2
    return agree(other, one, Tolerance(absolute=error, relative=error))


# A `.pte` that makes just one kernel call of a program.
# The trial has the program's shapes, dim orders, constants and arguments, and made-up activations.

_ERROR_CODE = re.compile(r"error:? (0x[0-9a-f]+)")
_FAILED_CHECK = re.compile(r"Check failed \((.+?)\):")
_ALIGNMENT = 16
_SCALARS = (schema.Int, schema.Double, schema.Bool)


class Refusal(NamedTuple):
    text: str


class KernelTrial:
    """One kernel call of a program, together with the calls that compute its sizes."""

    def __init__(self, program: Any, plan: Any, call: Any) -> None:
        self._program, self._plan = program, plan
        self._calls = _with_scalar_sources(plan, call)
        arguments = [index for each in self._calls for index in each.args]
        self._indices = list(dict.fromkeys(_reached(plan, arguments)))
        self._results = pte.expanded(plan, call.args[-1:])
        values = {index: plan.values[index].val for index in self._indices}
        self._tensors = {i: v for i, v in values.items() if isinstance(v, schema.Tensor)}
        self.unusual_orders = [
            tensor
            for tensor in map(tensor_of, self._tensors.values())
            if tensor and list(tensor.dim_order) != sorted(tensor.dim_order)
        ]
        self.is_dynamic = len(self._calls) > 1 or any(
            tensor.shape_dynamism != schema.TensorShapeDynamism.STATIC
            for tensor in self._tensors.values()
        )
        self.has_integer_inputs = any(
            not pte.is_float(tensor)
            for index, tensor in self._tensors.items()
            if index not in self._results
        )

    def signature(self) -> str:
        """Equal for calls that differ only in where their activations lie."""
        values = [self._renumbered(self._plan.values[index].val) for index in self._indices]
        alike = [
            replace(v, allocation_info=None) if isinstance(v, schema.Tensor) else v for v in values
        ]
        return repr((alike, self._instructions(), [self._operator(c) for c in self._calls]))

    def run(
        self, child: Child, with_zeros: bool, row_major: bool = False
    ) -> list[Tensor] | Refusal:
        """Make the call. With `row_major`, it gets the same values in the default dim order."""
        tensors = {
            index: replace(tensor, dim_order=sorted(tensor.dim_order)) if row_major else tensor
            for index, tensor in self._tensors.items()
        }
        try:
            outcome = try_on_runtime(child, self._as_pte(tensors, with_zeros))
        except ToolError as error:
            # Only a crash is the kernel's own doing.
            if error.inconclusive or not error.transient:
                raise
            return Refusal("it ends the process")
        if isinstance(outcome, str):
            code, check = _ERROR_CODE.search(outcome), _FAILED_CHECK.search(outcome + child.output)
            text = f"error {code[1]}" if code else "an error"
            return Refusal(f"{text}, from the check {check[1]}" if check else text)
        return outcome

    def _as_pte(self, tensors: dict[int, Any], with_zeros: bool) -> bytes:
        """The inputs are constants, since the runtime's Python side takes only two dim orders."""
        values = []
        # The format leaves the first constant and the first planned buffer unused.
        constants, planned = [schema.Buffer(b"")], _ALIGNMENT
        for index in self._indices:
            value = tensors.get(index) or self._renumbered(self._plan.values[index].val)
            if index in tensors and index in self._results:
                place = schema.AllocationDetails(1, planned, 0)
                value = replace(value, allocation_info=place, data_buffer_idx=0)
                planned += pte.size_of(value) + _ALIGNMENT - pte.size_of(value) % _ALIGNMENT
            elif index in tensors:
                content = to_bytes(self._content(index, with_zeros), value.dim_order)
                constants.append(schema.Buffer(content))
                value = replace(value, allocation_info=None, data_buffer_idx=len(constants) - 1)
            values.append(replace(value, extra_tensor_info=None) if index in tensors else value)
        plan = schema.ExecutionPlan(
            name="forward",
            container_meta_type=schema.ContainerMetadata("", ""),
            values=[schema.EValue(value) for value in values],
            inputs=[],
            outputs=[self._indices.index(index) for index in self._results if index in tensors],
            chains=[schema.Chain([], [], self._instructions(), None)],
            operators=[self._operator(call) for call in self._calls],
            delegates=[],
            non_const_buffer_sizes=[0, planned],
        )
        no_segment = schema.SubsegmentOffsets(0, [])
        program = schema.Program(self._program.version, [plan], constants, [], [], no_segment)
        with flatc_found():
            return bytes(call_out(serialize_pte_binary, PTEFile(program)))

    def _content(self, index: int, with_zeros: bool) -> Tensor:
        tensor = self._tensors[index]
        data, spec = pte.constant_bytes(self._program, tensor), tensor_of(tensor)
        if data is not None and spec:
            return from_bytes(data, spec)
        dtype, shape = get_scalar_type(tensor.scalar_type), tuple(tensor.sizes)
        generator = torch.Generator().manual_seed(index)
        if dtype.is_floating_point or dtype.is_complex:
            return (torch.rand(shape, generator=generator) * 0.8 + 0.1).to(dtype)
        # Wide integers are mostly indices, and narrow ones quantized values.
        low, high = (0, 2) if dtype == torch.bool else (1, 100 if dtype.itemsize <= 2 else 3)
        values = torch.randint(low, high, shape, generator=generator)
        return (torch.zeros_like(values) if with_zeros else values).to(dtype)

    def _operator(self, call: Any) -> Any:
        return self._plan.operators[call.op_index]

    def _instructions(self) -> list[Any]:
        return [
            schema.Instruction(schema.KernelCall(n, [*map(self._indices.index, call.args)]))
            for n, call in enumerate(self._calls)
        ]

    def _renumbered(self, value: Any) -> Any:
        if not isinstance(value, pte.LISTS_OF_VALUES):
            return value
        return replace(value, items=[i if i < 0 else self._indices.index(i) for i in value.items])


def _reached(plan: Any, indices: Sequence[int]) -> list[int]:
    """The indices, with a list's items before the list, since the runtime loads them in order."""
    found = []
    for index in indices:
        value = plan.values[index].val
        if isinstance(value, pte.LISTS_OF_VALUES):
            found += [item for item in value.items if item >= 0]
        found.append(index)
    return found


def _with_scalar_sources(plan: Any, call: Any) -> list[Any]:
    """A size that is computed when the program runs is stored as 0, so its ops have to run too."""
    calls = [call]
    wanted = set(_reached(plan, call.args[:-1]))
    for earlier in reversed(pte.kernel_calls(plan)):
        if earlier is not call:
            result = earlier.args[-1]
            if result in wanted and isinstance(plan.values[result].val, _SCALARS):
                calls.insert(0, earlier)
                wanted.update(_reached(plan, earlier.args))
    return calls
