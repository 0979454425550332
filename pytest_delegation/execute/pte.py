"""Open a serialized program, and look up its parts."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import le
from typing import Any, Literal

import numpy as np
import torch
from executorch.exir import schema
from executorch.exir._serialize._cord import Cord
from executorch.exir._serialize._program import (
    deserialize_pte_binary,
    serialize_pte_binary,
)
from executorch.exir.tensor import get_scalar_type
from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

from ..core.errors import DamagedProgram, MissingData
from ..core.findings import DEQUANTIZE_OPS, QUANTIZE_OPS, ProgramTensor
from ..core.wording import counted
from ..upstream.blame import call_out, is_from_outside
from ..upstream.export_script import flatc_found
from .graphs.quantization import Quantization
from .layouts import dtype_name

# The items of such a list are indices of other values. -1 stands for None.
LISTS_OF_VALUES = (schema.IntList, schema.TensorList, schema.OptionalTensorList)


@dataclass(frozen=True)
class File:
    """All that a `.pte` and its `.ptd` files hold."""

    program: Any
    # What the buffers start with, by their tensors' `data_buffer_idx`.
    initial_values: Sequence[bytes]
    named_data: Mapping[str, bytes]

    def inputs_of(self, method: str) -> tuple[ProgramTensor | None, ...]:
        return interface_of(self.program, plan_named(self.program, method), "input")

    def outputs_of(self, method: str) -> tuple[ProgramTensor | None, ...]:
        return interface_of(self.program, plan_named(self.program, method), "output")

    def stored_bytes(self, tensor: Any) -> bytes | None:
        """A constant's values, or those that a buffer starts with."""
        extra = tensor.extra_tensor_info
        if extra and extra.location:
            if extra.fully_qualified_name not in self.named_data:
                raise MissingData(f"{extra.fully_qualified_name} is in none of its .ptd files")
            return self.named_data[extra.fully_qualified_name][: size_of(tensor)]
        if tensor.allocation_info and tensor.data_buffer_idx:
            _require_within(self.initial_values, [tensor.data_buffer_idx])
            return self.initial_values[int(tensor.data_buffer_idx)][: size_of(tensor)]
        return constant_bytes(self.program, tensor)


def open_file(data: bytes, ptds: Sequence[bytes] = ()) -> File:
    """Parse and validate a `.pte`. An error while reading the result is then a bug of ours."""
    named_data = {}
    with flatc_found(), damaged_if_refused():
        file = deserialize_pte_binary(data)
        if store := file.named_data:
            named_data = {key: store.buffers[at.buffer_index] for key, at in store.pte_data.items()}
    named_data |= named_data_in(ptds)
    _require_present(file.program.execution_plan)
    for plan in file.program.execution_plan:
        _require_whole(file.program, plan)
    return File(file.program, [each.storage for each in file.mutable_data or ()], named_data)


def cut_after(pte: bytes, method: str, last: int) -> bytes:
    """A `.pte` whose method ends with this instruction. It returns all results still in memory."""
    with flatc_found():
        file = call_out(deserialize_pte_binary, pte)
        plan = plan_named(file.program, method)
        (chain,) = plan.chains
        del chain.instructions[last + 1 :]
        results: dict[int, Any] = {}
        # A tensor that no earlier instruction has used is a result, or a view of one.
        seen = set(plan.inputs)
        for call in instructions(plan):
            for index in expanded(plan, call.args):
                tensor = plan.values[index].val
                if index not in seen and getattr(tensor, "allocation_info", None):
                    results = {n: t for n, t in results.items() if not _overlap(t, tensor)}
                    results[index] = tensor
                seen.add(index)
        plan.outputs = list(results)
        return bytes(call_out(serialize_pte_binary, file, extract_delegate_segments=True))


def _overlap(one: Any, other: Any) -> bool:
    here, there = one.allocation_info, other.allocation_info
    distance = there.memory_offset - here.memory_offset
    return bool(here.memory_id == there.memory_id and -size_of(other) < distance < size_of(one))


def named_data_in(ptds: Sequence[bytes]) -> dict[str, bytes]:
    named_data: dict[str, bytes] = {}
    with flatc_found(), damaged_if_refused():
        for ptd in ptds:
            held = FlatTensorSerializer().deserialize(Cord(ptd))
            named_data |= {
                key: held.buffers[at.buffer_index] for key, at in held.named_data.items()
            }
    return named_data


@contextmanager
def damaged_if_refused() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_from_outside(error):
            raise
        raise DamagedProgram(f"ExecuTorch cannot parse it: {type(error).__name__}") from error


def _require_whole(program: Any, plan: Any) -> None:
    _require_present(plan.values, plan.inputs, plan.outputs, plan.chains, plan.operators)
    _require_present(plan.delegates, plan.non_const_buffer_sizes)
    _require_present(*(chain.instructions for chain in plan.chains))
    _require_present(*(delegate.compile_specs for delegate in plan.delegates))
    _require_within(plan.values, [*plan.inputs, *plan.outputs])
    _require_within(program.backend_delegate_data, [d.processed.index for d in plan.delegates])
    for value in (each.val for each in plan.values):
        if isinstance(value, LISTS_OF_VALUES):
            _require_present(value.items)
            _require_within(plan.values, [item for item in value.items if item != -1])
        elif isinstance(value, schema.Tensor):
            _require_present(value.sizes, value.dim_order)
            is_sound = sorted(value.dim_order) == list(range(len(value.sizes)))
            if not is_sound or min(value.sizes, default=0) < 0:
                raise DamagedProgram("a tensor has impossible sizes or dims")
            with damaged_if_refused():
                get_scalar_type(value.scalar_type)
            constant_bytes(program, value)
            if place := value.allocation_info:
                _require_within(plan.non_const_buffer_sizes, [place.memory_id])
    for call in instructions(plan):
        if isinstance(call, schema.KernelCall | schema.DelegateCall):
            _require_present(call.args or None)
        if isinstance(call, schema.KernelCall):
            _require_within(plan.operators, [call.op_index])
        elif isinstance(call, schema.DelegateCall):
            _require_within(plan.delegates, [call.delegate_index])
        elif isinstance(call, schema.JumpFalseCall) and call.destination_instruction < 0:
            raise DamagedProgram("a jump leads nowhere")
        _require_within(plan.values, values_used_by(call))


def _require_present(*parts: object) -> None:
    """A list that a flatbuffer lacks is read as None."""
    if any(part is None for part in parts):
        raise DamagedProgram("a part of it is missing")


def _require_within(table: Sized | None, indices: Iterable[int]) -> None:
    if not all(0 <= index < len(table or ()) for index in indices):
        raise DamagedProgram("it refers to a part that it does not have")


def kernels(program: Any) -> tuple[str, ...]:
    """The CPU kernels that the firmware must link, named as its build wants them."""
    names = {kernel_name(op) for plan in program.execution_plan for op in plan.operators}
    return tuple(sorted(names))


def kernel_name(operator: Any) -> str:
    return f"{operator.name}.{operator.overload}".rstrip(".")


def computing_plans(program: Any) -> list[Any]:
    """All methods but those that return a constant, such as an input's scale."""
    return [plan for plan in program.execution_plan if plan.inputs or instructions(plan)]


# Where `MemoryPlanningPass(share_mutable_buffers=True)` puts the buffers.
_SHARED_ARENA = 2


def shared_arenas(program: Any) -> dict[int, int]:
    """The sizes of the planned buffers that the firmware gives to all methods, by their ids.

    The format has no mark for that. So this goes by what upstream's pass leaves: a last arena of
    one size in every method, with no input in it.
    """
    plans = computing_plans(program)
    sizes = {tuple(plan.non_const_buffer_sizes[_SHARED_ARENA:]) for plan in plans}
    if len(plans) < 2 or len(sizes) > 1 or len(size := sizes.pop()) != 1:
        return {}
    holds_input = any(_is_shared(plan.values[n].val) for plan in plans for n in plan.inputs)
    return {} if holds_input else {_SHARED_ARENA: size[0]}


def _is_shared(value: Any) -> bool:
    place = getattr(value, "allocation_info", None)
    return place is not None and place.memory_id == _SHARED_ARENA


def named_buffers(plan: Any) -> dict[str, int | None]:
    """The buffers whose names the file records, each with its offset in the shared arena."""
    return {
        value.extra_tensor_info.fully_qualified_name: (
            value.allocation_info.memory_offset if _is_shared(value) else None
        )
        for value in (each.val for each in plan.values)
        if isinstance(value, schema.Tensor) and value.allocation_info and value.extra_tensor_info
        if value.extra_tensor_info.fully_qualified_name
    }


def plan_named(program: Any, name: str) -> Any:
    return next(plan for plan in program.execution_plan if plan.name == name)


def instructions(plan: Any) -> list[Any]:
    return [each.instr_args for chain in plan.chains for each in chain.instructions]


def kernel_calls(plan: Any) -> list[Any]:
    return [each for each in instructions(plan) if isinstance(each, schema.KernelCall)]


def values_used_by(call: Any) -> list[int]:
    """The values that an instruction reads or writes. A kernel's last one is its result."""
    if isinstance(call, schema.KernelCall | schema.DelegateCall):
        return list(call.args)
    if isinstance(call, schema.MoveCall):
        return [call.move_from, call.move_to]
    return [call.cond_value_index] if isinstance(call, schema.JumpFalseCall) else []


def expanded(plan: Any, indices: Sequence[int]) -> list[int]:
    """The indices of values, with those of a list's tensors in the place of the list."""
    found = []
    for index in indices:
        value = plan.values[index].val
        is_list = isinstance(value, schema.TensorList | schema.OptionalTensorList)
        found += [item for item in value.items if item >= 0] if is_list else [index]
    return found


def op_of(plan: Any, call: Any) -> str:
    """A kernel's name, with a dot after its namespace as in a graph."""
    return kernel_name(plan.operators[call.op_index]).replace("::", ".")


def names_at_the_boundary(plan: Any) -> dict[int, str]:
    """Name the values that are the method's inputs and outputs, converted or not."""
    inputs = {index: f"input {n}" for n, index in enumerate(plan.inputs)}
    outputs = {index: f"output {n}" for n, index in enumerate(plan.outputs)}
    names = outputs | inputs
    for call in kernel_calls(plan):
        source, result = call.args[0], call.args[-1]
        if op_of(plan, call).startswith(QUANTIZE_OPS) and source in inputs:
            names[result] = inputs[source]
        elif op_of(plan, call).startswith(DEQUANTIZE_OPS) and result in outputs:
            names[source] = outputs[result]
    return names


def constant_bytes(program: Any, value: Any) -> bytes | None:
    """The data of a constant tensor that the `.pte` itself holds, or None for anything else."""
    # With planned memory, the index is that of a buffer's initial value, in another table.
    if not isinstance(value, schema.Tensor) or not value.data_buffer_idx or value.allocation_info:
        return None
    if value.extra_tensor_info and value.extra_tensor_info.location:
        return None
    _require_within(program.constant_buffer, [value.data_buffer_idx])
    stored: bytes = program.constant_buffer[value.data_buffer_idx].storage
    if len(stored) < size_of(value):
        raise DamagedProgram("a constant is shorter than its shape")
    return stored[: size_of(value)]


def size_of(tensor: Any) -> int:
    """A tensor's size in bytes."""
    return int(math.prod(tensor.sizes) * get_scalar_type(tensor.scalar_type).itemsize)


def is_float(value: Any) -> bool:
    return isinstance(value, schema.Tensor) and get_scalar_type(value.scalar_type).is_floating_point


QUANTIZED_DTYPES = ("int8", "uint8", "int16", "uint16")


def interface_of(
    program: Any, plan: Any, side: Literal["input", "output"]
) -> tuple[ProgramTensor | None, ...]:
    """A method's inputs or outputs, as the firmware has to treat them. `side` says which."""
    found = [tensor_of(plan.values[index].val) for index in getattr(plan, f"{side}s")]
    declared = _declared(program, plan.name, side)
    positions = list(declared)
    if side == "output":
        # Upstream's numbers count updated buffers too, which the `.pte` does not return.
        positions = [n for n, each in enumerate(found) if each and each.dtype in QUANTIZED_DTYPES]
    if len(positions) == len(declared):
        for position, (scale, zero_point) in zip(positions, declared.values(), strict=True):
            if position < len(found) and (tensor := found[position]):
                found[position] = replace(tensor, scale=scale, zero_point=zero_point)
    return tuple(found)


def tensor_of(value: Any) -> ProgramTensor | None:
    if not isinstance(value, schema.Tensor):
        return None
    return ProgramTensor(
        shape=tuple(value.sizes),
        dtype=dtype_name(get_scalar_type(value.scalar_type)),
        dim_order=tuple(map(int, value.dim_order)),
    )


def why_not_taken(plan: Any, inputs: Sequence[Any]) -> str | None:
    """Words on the first of these inputs that is not what the method declares."""
    if len(inputs) != len(plan.inputs):
        return f"{plan.name} takes {counted(len(plan.inputs), 'input')}, and got {len(inputs)}"
    for position, (given, index) in enumerate(zip(inputs, plan.inputs, strict=True)):
        declared = plan.values[index].val
        name = f"input {position} of {plan.name}"
        if (spec := tensor_of(declared)) is None:
            if isinstance(given, torch.Tensor):
                return f"{name} is no tensor, and got {described(given)}"
            if not _is_as_exported(given, exported := plain_value(declared)):
                return f"{name} is fixed at {exported!r} since export, and got {given!r:.80}"
            continue
        is_dynamic = declared.shape_dynamism != schema.TensorShapeDynamism.STATIC
        wanted = f"{spec.dtype} of {'at most ' * is_dynamic}shape {spec.shape}"
        if not isinstance(given, torch.Tensor):
            return f"{name} is a tensor, {wanted}, and got {described(given)}"
        if given.layout != torch.strided or given.device.type != "cpu":
            return f"{name} must be a dense tensor on the CPU"
        is_within = given.ndim == len(spec.shape) and all(map(le, given.shape, spec.shape))
        fits = is_within if is_dynamic else given.shape == spec.shape
        if not fits or dtype_name(given.dtype) != spec.dtype:
            return f"{name} is {wanted}, and got {described(given)}"
    return None


def plain_value(value: Any) -> Any:
    """The number, truth value or text that a value holds, or None."""
    if isinstance(value, schema.Double):
        # The file has the infinities as text.
        return float(value.double_val)
    return next(iter(vars(value).values()), None)


def _is_as_exported(given: Any, exported: Any) -> bool:
    """The rule of `Method::set_input`, with its tolerance for floats."""
    if isinstance(exported, float) and isinstance(given, float):
        return bool(np.isclose(given, exported, rtol=1e-5, atol=1e-4, equal_nan=True))
    given = given.item() if isinstance(given, np.generic) else given
    return type(given) is type(exported) and given == exported


def described(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return f"a value of type {type(value).__name__}"
    return f"{dtype_name(value.dtype)} of shape {tuple(value.shape)}"


def _declared(program: Any, method: str, side: str) -> dict[int, tuple[float, int]]:
    """`QuantizeInputs` and `QuantizeOutputs` leave them in methods such as `input0_scale`."""
    returned = {
        plan.name: plan.values[plan.outputs[0]].val
        for plan in program.execution_plan
        if plan.outputs and not plan.inputs
    }
    # Without a method's name, they are taken to be those of `forward`.
    prefix = "(forward_)?" if method == "forward" else f"{re.escape(method)}_"
    declared = {}
    for name, scale in returned.items():
        if match := re.fullmatch(rf"{prefix}{side}(?P<position>\d+)_scale", name):
            zero_point = returned.get(f"{name.removesuffix('scale')}zp")
            if isinstance(scale, schema.Double) and isinstance(zero_point, schema.Int):
                declared[int(match["position"])] = float(scale.double_val), zero_point.int_val
    return dict(sorted(declared.items()))


# How a finished program quantizes its inputs and outputs, as far as the file itself shows.


def conversions_of(
    program: Any, plan: Any, side: Literal["input", "output"]
) -> list[Quantization | None]:
    """For an integer tensor what the file records, and for a float one what its kernel does."""
    conversions: list[Quantization | None] = []
    for index, spec in zip(
        getattr(plan, f"{side}s"), interface_of(program, plan, side), strict=True
    ):
        is_kernels = spec and getattr(torch, spec.dtype).is_floating_point
        conversions.append(
            _of_kernel(plan, index, side) if is_kernels else Quantization.of_tensor(spec)
        )
    return conversions


def _of_kernel(plan: Any, index: int, side: str) -> Quantization | None:
    """The conversion that is the only reader of a float input, or the writer of a float output."""
    users = [call for call in instructions(plan) if index in values_used_by(call)]
    if len(users) != 1 or not isinstance(call := users[0], schema.KernelCall):
        return None
    op = op_of(plan, call)
    if not op.startswith(QUANTIZE_OPS if side == "input" else DEQUANTIZE_OPS):
        return None
    values = [plan.values[each].val for each in call.args]
    integers = tensor_of(values[-1 if side == "input" else 0])
    kinds = [type(value) for value in values[1:5]]
    if integers is None or kinds != [schema.Double, schema.Int, schema.Int, schema.Int]:
        return None
    scale = float(values[1].double_val)
    zero_point, lowest, highest = (value.int_val for value in values[2:5])
    if not 0 < scale < math.inf:
        return None
    return Quantization(scale, zero_point, lowest, highest, getattr(torch, integers.dtype))
