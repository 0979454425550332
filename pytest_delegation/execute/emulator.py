"""Run a serialized program from its bytes, as the device's runtime does.

Its tensors lie where its memory plan puts them, so two that overlap spoil each other here too. The
caller supplies the delegates, and the `Cpu` that computes the kernels.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..core.errors import DamagedProgram
from ..core.findings import DEQUANTIZE_OPS, ProgramTensor
from ..upstream.blame import call_out
from . import pte
from .layouts import from_memory, to_memory
from .runner import KernelFailed, NotRunnable, Runner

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


# A delegate gets the call's inputs and then its outputs, with their dims in the order of memory.
DelegateCall = Callable[[list[Tensor]], None]


class Emulator(Runner):
    """Runs a `.pte` with the caller's delegates, and with `cpu` for its kernels."""

    def __init__(
        self, file: pte.File, load_delegate: Callable[[DelegateSite], DelegateCall], cpu: Cpu
    ) -> None:
        self._file, self._load_delegate, self._cpu = file, load_delegate, cpu
        self.reset()

    def reset(self) -> None:
        file = self._file
        shared = {n: _zeros(size) for n, size in pte.shared_arenas(file.program).items()}
        self._methods = {
            plan.name: LoadedMethod(file, plan.name, self._load_delegate, self._cpu, shared)
            for plan in file.program.execution_plan
        }

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        return self._methods[method](inputs)


class LoadedMethod:
    """One method, whose memory, and so its state, lasts from call to call."""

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
            # The size is decided while the program runs. The plan has room for the largest.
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


# Compute the CPU kernels of a serialized program with PyTorch's ops.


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
# No device has the memory for more. A damaged number must not stall the host.
_MOST_ELEMENTS = 250_000_000
# Another order of a sum, or another `exp`, moves a float32 result by less than this share of the
# tensor's largest value. That is 64 times the precision of a float32.
_FLOAT_ROUNDING = 2**-17


class MissingKernel(NotRunnable):
    """PyTorch has no code for a kernel, such as one that only the user's firmware registers."""


def import_ops_of(kernels: Iterable[str]) -> None:
    for namespace in {name.partition("::")[0] for name in kernels}:
        for module in _DEFINED_IN.get(namespace, ()):
            importlib.import_module(module)


class Cpu:
    def __init__(self) -> None:
        # The calls whose results are known to have a plausible size.
        self._checked: set[int] = set()

    def call(self, name: str, values: Sequence[Any], call_id: int) -> list[Any]:
        """The kernel's flat results. `values` are its arguments, and then the results' places."""
        function, takes = _kernel(name)
        # For most kernels, the result's place is also the last argument.
        arguments = dict(zip(takes, values, strict=False))
        wanted = [each.name for each in function._schema.arguments]
        if not arguments.keys() >= set(wanted):
            raise KernelFailed(f"a call of {name} with other arguments than PyTorch knows")
        arguments = {key: arguments[key] for key in wanted}
        if call_id not in self._checked:
            _require_plausible_result(function, arguments)
            self._checked.add(call_id)
        try:
            return tree_leaves(call_out(function, **arguments))
        except NotImplementedError as error:
            raise MissingKernel(f"the kernel {name}, which PyTorch cannot compute") from error
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise KernelFailed(f"a call of {name} that PyTorch refuses ({reason})") from error


class SkippingCpu(Cpu):
    """Gives made-up results for a kernel that PyTorch lacks, so that the delegates after it run."""

    def __init__(self) -> None:
        super().__init__()
        self.skipped: dict[str, None] = {}
        self._generator = torch.Generator().manual_seed(0)

    def call(self, name: str, values: Sequence[Any], call_id: int) -> list[Any]:
        try:
            return super().call(name, values, call_id)
        except MissingKernel:
            self.skipped[name] = None
            return tree_leaves(tree_map_only(Tensor, self._made_up, values[-1]))

    def _made_up(self, place: Tensor) -> Tensor:
        if place.is_floating_point():
            return torch.randn(place.shape, generator=self._generator)
        # A wide integer is mostly an index, and zero is the one that is always valid.
        if place.dtype not in (torch.int8, torch.uint8, torch.int16):
            return torch.zeros_like(place)
        limits = torch.iinfo(place.dtype)
        return torch.randint(limits.min, limits.max + 1, place.shape, generator=self._generator)


class OtherRoundingCpu(Cpu):
    """Moves each float result as far as another implementation of the kernel could round it.

    Two with one `seed` and opposite `sign`s move each value both ways. So between them, they flip
    every quantized value that lies near a tie.
    """

    def __init__(self, seed: int, sign: int) -> None:
        super().__init__()
        self._generator, self._sign = torch.Generator().manual_seed(seed), sign

    def call(self, name: str, values: Sequence[Any], call_id: int) -> list[Any]:
        results = super().call(name, values, call_id)
        # One multiplication rounds alike everywhere.
        if name.replace("::", ".").startswith(DEQUANTIZE_OPS):
            return results
        return [self._moved(each) if _is_float(each) else each for each in results]

    def _moved(self, result: Tensor) -> Tensor:
        share = max(_FLOAT_ROUNDING, torch.finfo(result.dtype).eps)
        largest = result.nan_to_num(0.0, 0.0, 0.0).abs().max()
        signs = torch.randint(2, result.shape, generator=self._generator) * 2 - 1
        # A zero, as from a ReLU or padding, is exact.
        return result + (result != 0) * signs * self._sign * share * largest


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 0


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
    if namespace == "executorch_prim":
        # PyTorch has one op for all kinds of number, where the runtime has a kernel for integers.
        overload = overload.replace("int", "Scalar")
    packet: Any = getattr(getattr(torch.ops, namespace), short_name, None)
    if (kernel := getattr(packet, overload or "default", None)) is None:
        raise MissingKernel(f"the kernel {name}, which PyTorch does not know")

    def signature(op: Any) -> list[tuple[str, str, bool]]:
        return [(each.name, str(each.type), each.is_out) for each in op._schema.arguments]

    plain = [argument for argument in signature(kernel) if not argument[-1]]
    alike = (op for each in packet.overloads() if signature(op := getattr(packet, each)) == plain)
    return next(alike, kernel), [argument[0] for argument in signature(kernel)]
