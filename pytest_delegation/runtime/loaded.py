"""Run a serialized program from its bytes, as the device's runtime does.

Its tensors lie where its memory plan puts them, so two that overlap spoil each other here too. The
caller supplies the delegates, and the `Cpu` that computes the kernels.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type
from torch import Tensor

from ..errors import DamagedProgram
from ..findings import ProgramTensor
from ..graphs import pte
from ..inputs.layouts import from_memory, to_memory
from .calls import KernelFailed
from .cpu import Cpu, import_ops_of

# No device has more memory, and no loop on one is longer. A damaged number must not stall the host.
_MOST_BYTES = 2**34
_MOST_REPEATS = 1_000_000


@dataclass(frozen=True)
class DelegateSite:
    """One call of a delegate in a method."""

    method: str
    # How many such calls stand before it.
    number: int
    backend_id: str
    payload: bytes
    # By key, the data that the program keeps beside its payloads or in a `.ptd`.
    named_data: Mapping[str, bytes]
    # For each argument, what a report calls it, if it is an input or output of the method.
    names: Sequence[str | None]
    tensors: Sequence[ProgramTensor | None]


# It gets the call's inputs and then its outputs, with their dims in the order of memory.
DelegateCall = Callable[[list[Tensor]], None]


def load_methods(
    file: pte.File, load_delegate: Callable[[DelegateSite], DelegateCall], cpu: Cpu
) -> dict[str, "LoadedMethod"]:
    shared = {n: _zeros(size) for n, size in pte.shared_arenas(file.program).items()}
    names = (plan.name for plan in file.program.execution_plan)
    return {name: LoadedMethod(file, name, load_delegate, cpu, shared) for name in names}


class LoadedMethod:
    """Its memory, and so its state, lasts from call to call."""

    def __init__(
        self,
        file: pte.File,
        name: str,
        load_delegate: Callable[[DelegateSite], DelegateCall],
        cpu: Cpu,
        shared: Mapping[int, Tensor],
    ) -> None:
        """`shared` has the planned buffers that are the same for all methods, by their ids."""
        self._file, self._cpu = file, cpu
        self._plan = plan = pte.plan_named(file.program, name)
        self._calls = pte.instructions(plan)
        # These imports print, so they are made while loading, which is muted.
        import_ops_of(each.name for each in plan.operators)
        # A buffer without stored values starts at zero. The serialize stage has warned of that.
        self._planned = [
            shared[n] if n in shared else _zeros(size)
            for n, size in enumerate(plan.non_const_buffer_sizes)
        ]
        self._values = [self._initial(each.val) for each in plan.values]
        self._delegates: dict[int, DelegateCall] = {}
        # All rows of each tensor that a loop fills one by one, by the index of its value.
        self._rows: dict[int, Tensor] = {}
        names = pte.names_at_the_boundary(plan)
        for position, call in enumerate(self._calls):
            if isinstance(call, schema.DelegateCall):
                delegate = plan.delegates[call.delegate_index]
                site = DelegateSite(
                    method=name,
                    number=len(self._delegates),
                    backend_id=delegate.id,
                    payload=file.program.backend_delegate_data[delegate.processed.index].data,
                    named_data=file.named_data,
                    names=[names.get(index) for index in call.args],
                    tensors=[pte.tensor_of(plan.values[index].val) for index in call.args],
                )
                self._delegates[position] = load_delegate(site)

    @torch.no_grad()
    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        for index, value in zip(self._plan.inputs, inputs, strict=True):
            self._store(index, value)
        position = steps = 0
        while position < len(self._calls):
            call, position, steps = self._calls[position], position + 1, steps + 1
            if steps > len(self._calls) + _MOST_REPEATS:
                raise KernelFailed(f"a loop of more than {_MOST_REPEATS:,} steps")
            if isinstance(call, schema.KernelCall):
                self._call_kernel(call)
            elif isinstance(call, schema.DelegateCall):
                self._delegates[position - 1]([self._in_memory_order(n) for n in call.args])
            elif isinstance(call, schema.MoveCall):
                self._values[call.move_to] = self._values[call.move_from]
            elif isinstance(call, schema.JumpFalseCall) and not self._holds(call.cond_value_index):
                position = call.destination_instruction
        outputs = map(self._value, self._plan.outputs)
        return [each.clone() if isinstance(each, Tensor) else each for each in outputs]

    def _initial(self, value: Any) -> Any:
        if isinstance(value, schema.Tensor):
            return self._tensor(value)
        return value if isinstance(value, pte.LISTS_OF_VALUES) else pte.plain_value(value)

    def _tensor(self, tensor: Any) -> Tensor:
        size, place = pte.size_of(tensor), tensor.allocation_info
        memory = self._planned[place.memory_id][place.memory_offset :] if place else _zeros(size)
        memory, dtype = memory[:size], get_scalar_type(tensor.scalar_type)
        stored = self._file.stored_bytes(tensor) if size else None
        is_aligned = not (size and memory.storage_offset() % dtype.itemsize)
        if len(memory) < size or not is_aligned or (stored is not None and len(stored) < size):
            raise DamagedProgram("a tensor does not fit its memory")
        if stored is not None:
            memory.copy_(torch.frombuffer(bytearray(stored), dtype=torch.uint8))
        elements = memory.view(dtype) if size else torch.empty(0, dtype=dtype)
        return from_memory(elements, tensor.sizes, tensor.dim_order)

    def _value(self, index: int) -> Any:
        value = self._values[index]
        if isinstance(value, pte.LISTS_OF_VALUES):
            return [None if item < 0 else self._values[item] for item in value.items]
        return value

    def _holds(self, index: int) -> bool:
        return bool(torch.as_tensor(self._values[index]).all())

    def _in_memory_order(self, index: int) -> Tensor:
        tensor: Tensor = self._values[index]
        return tensor.permute(list(self._plan.values[index].val.dim_order))

    def _store(self, index: int, value: Any) -> None:
        place = self._values[index]
        if isinstance(place, Tensor) != isinstance(value, Tensor):
            raise DamagedProgram("a tensor and a number have changed places")
        if not isinstance(place, Tensor):
            self._values[index] = value
        elif place.shape == value.shape:
            # The value can be a view of the memory that it goes into.
            place.copy_(value.clone())
        else:
            # Its size is decided while the program runs. The plan has room for the largest.
            tensor = replace(self._plan.values[index].val, sizes=list(value.shape))
            if value.ndim != len(tensor.dim_order):
                raise DamagedProgram("a result has other dims than its tensor")
            self._values[index] = self._tensor(tensor).copy_(value.clone())

    def _call_kernel(self, call: Any) -> None:
        name = pte.kernel_name(self._plan.operators[call.op_index])
        # PyTorch has no ops for these two, which work on the runtime's own tensors.
        if name.startswith("executorch_prim::et_view"):
            self._view(*_three(call.args))
        elif name.startswith("executorch_prim::et_copy_index"):
            self._copy_row(*_three(call.args))
        else:
            results = self._cpu.call(name, [*map(self._value, call.args)], id(call))
            places = pte.expanded(self._plan, call.args[-1:])
            for index, result in zip(places, results, strict=False):
                self._store(index, result)

    def _view(self, source: int, sizes: int, view: int) -> None:
        """The view gets the memory of its source, as that lies."""
        elements, shape = self._in_memory_order(source).view(-1), self._value(sizes)
        if -1 in shape:
            shape[shape.index(-1)] = len(elements) // max(1, -math.prod(shape))
        dim_order = self._plan.values[view].val.dim_order
        if math.prod(shape) != len(elements) or len(shape) != len(dim_order):
            raise DamagedProgram("a view has other elements or dims than its tensor")
        self._values[view] = from_memory(elements, shape, dim_order)

    def _copy_row(self, stack: int, row: int, number: int) -> None:
        """A `map` or `scan` stacks its results so. The stack ends with the row written last."""
        rows, position = self._rows.setdefault(stack, self._values[stack]), self._values[number]
        if not 0 <= position < len(rows) or rows.shape[1:] != self._values[row].shape:
            raise DamagedProgram("a loop's result does not fit its tensor")
        elements = to_memory(self._values[row], self._plan.values[row].val.dim_order)
        memory = rows.permute(list(self._plan.values[stack].val.dim_order)).view(len(rows), -1)
        memory[position] = elements
        self._values[stack] = rows[: position + 1]


def _three(arguments: Sequence[int]) -> tuple[int, int, int]:
    if len(arguments) != 3:
        raise DamagedProgram("a kernel of the runtime lacks an argument")
    return arguments[0], arguments[1], arguments[2]


def _zeros(size: int) -> Tensor:
    """NumPy's zeros take up no memory until they are written to."""
    if not 0 <= size <= _MOST_BYTES:
        raise DamagedProgram(f"it asks for {size:,} bytes of memory")
    return torch.from_numpy(np.zeros(size, np.uint8))
