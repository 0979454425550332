"""Run a serialized program from its bytes, as the device's runtime does.

Its tensors lie where its memory plan puts them, so two that overlap spoil each other here too. The
ops on the CPU are computed by PyTorch. The caller supplies the delegates.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import DamagedProgram
from ..findings import ProgramTensor
from ..graphs import pte
from ..inputs.layouts import from_memory
from ..isolation.blame import call_out
from .calls import KernelFailed, NotRunnable

# The modules that tell PyTorch of the ops of these namespaces.
_DEFINED_IN = {
    "cortex_m": ["executorch.backends.cortex_m.ops.operators"],
    "dim_order_ops": ["executorch.exir.passes.dim_order_ops_registry"],
    "executorch_prim": ["executorch.exir.passes.executorch_prim_ops_registry"],
    # The last has the forms with `out` that a file names. In older releases it needs the second.
    "quantized_decomposed": [
        "torch.ao.quantization.fx._decomposed",
        "executorch.extension.pybindings.portable_lib",
        "executorch.kernels.quantized",
    ],
}


# No device has more memory, and no loop on one is longer. A damaged number must not stall the host.
_MOST_BYTES = 2**34
_MOST_ELEMENTS = 250_000_000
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
    file: pte.File, load_delegate: Callable[[DelegateSite], DelegateCall]
) -> dict[str, "LoadedMethod"]:
    shared = {n: _zeros(size) for n, size in pte.shared_arenas(file.program).items()}
    names = (plan.name for plan in file.program.execution_plan)
    return {name: LoadedMethod(file, name, load_delegate, shared) for name in names}


class LoadedMethod:
    """Its memory, and so its state, lasts from call to call."""

    def __init__(
        self,
        file: pte.File,
        name: str,
        load_delegate: Callable[[DelegateSite], DelegateCall],
        shared: Mapping[int, Tensor],
    ) -> None:
        """`shared` has the planned buffers that are the same for all methods, by their ids."""
        self._file = file
        self._plan = plan = pte.plan_named(file.program, name)
        self._calls = pte.instructions(plan)
        # These imports print, so they are made while loading, which is muted.
        for namespace in {each.name.partition("::")[0] for each in plan.operators}:
            for module in _DEFINED_IN.get(namespace, ()):
                importlib.import_module(module)
        # A buffer without stored values starts at zero. The serialize stage has warned of that.
        self._planned = [
            shared[n] if n in shared else _zeros(size)
            for n, size in enumerate(plan.non_const_buffer_sizes)
        ]
        self._values = [self._initial(each.val) for each in plan.values]
        self._delegates: dict[int, DelegateCall] = {}
        # The kernel calls whose results are known to fit their places, by their ids.
        self._with_room: set[int] = set()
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
        if isinstance(value, schema.Double):
            # The file has the infinities as text.
            return float(value.double_val)
        if isinstance(value, pte.LISTS_OF_VALUES):
            return value
        return next(iter(vars(value).values()), None)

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
        function, takes = _kernel(name)
        # The last value is the result, which for most kernels is also the last argument.
        arguments = {key: self._value(index) for key, index in zip(takes, call.args, strict=False)}
        wanted = [each.name for each in function._schema.arguments]
        if not arguments.keys() >= set(wanted):
            raise KernelFailed(f"a call of {name} with other arguments than PyTorch knows")
        arguments = {key: arguments[key] for key in wanted}
        if id(call) not in self._with_room:
            _require_plausible_result(function, arguments)
            self._with_room.add(id(call))
        try:
            results = call_out(function, **arguments)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise KernelFailed(f"a call of {name} that PyTorch refuses ({reason})") from error
        for index, result in zip(
            pte.expanded(self._plan, call.args[-1:]), tree_leaves(results), strict=False
        ):
            self._store(index, result)


def _zeros(size: int) -> Tensor:
    """NumPy's zeros take up no memory until they are written to."""
    if not 0 <= size <= _MOST_BYTES:
        raise DamagedProgram(f"it asks for {size:,} bytes of memory")
    return torch.from_numpy(np.zeros(size, np.uint8))


def _require_plausible_result(function: Any, arguments: Mapping[str, Any]) -> None:
    """One damaged number, such as a padding, can have a kernel fill all of the host's memory."""
    try:
        results = function(**tree_map_only(Tensor, lambda each: each.to("meta"), arguments))
    except Exception:
        # Not every op can tell its result's size without computing it.
        return
    for result in tree_leaves(results):
        if isinstance(result, Tensor) and result.numel() > _MOST_ELEMENTS:
            raise DamagedProgram(f"an op in it would make {result.numel():,} elements")


@cache
def _kernel(name: str) -> tuple[Any, list[str]]:
    """The op that computes a kernel, and the names of the kernel's arguments.

    That op is the one without `out` arguments, if there is one. Most others have no Python code.
    """
    namespace, _, rest = name.partition("::")
    short_name, _, overload = rest.partition(".")
    packet: Any = getattr(getattr(torch.ops, namespace), short_name, None)
    if (kernel := getattr(packet, overload or "default", None)) is None:
        raise NotRunnable(f"the kernel {name}, which PyTorch does not know")

    def signature(op: Any) -> list[tuple[str, str, bool]]:
        return [(each.name, str(each.type), each.is_out) for each in op._schema.arguments]

    plain = [argument for argument in signature(kernel) if not argument[-1]]
    alike = (op for each in packet.overloads() if signature(op := getattr(packet, each)) == plain)
    return next(alike, kernel), [argument[0] for argument in signature(kernel)]
