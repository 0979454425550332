"""What a program costs: the memory that the runtime sets aside, and the cycles of each layer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from executorch.exir import schema

from ..backends.roles import Delegate, delegate_in
from ..backends.target import HasCosts, executorch_release
from ..build.producers import Build, SourceBuild
from ..core.findings import DelegateMemory, Findings, GroupCost, LayerCost, Memory
from ..core.warning_codes import CaseWarning
from ..core.wording import module_name
from ..execute.pte import is_float, kernel_calls, op_of, shared_arenas, size_of

T = TypeVar("T")


def check_memory(build: Build, findings: Findings) -> Findings:
    program, target = build.program, build.case.target
    needs, warnings = DelegateMemory(), list[CaseWarning]()
    with build.reading_the_program():
        parsed = program.outline.program
        if isinstance(target, HasCosts):
            needs, warnings = target.delegate_memory(delegates_of(parsed), findings.estimates)
        memory = memory_of_program(parsed, len(program.pte), needs)
    for name, cycles in (
        build.lowered.cycles_by_method.items() if isinstance(build, SourceBuild) else ()
    ):
        findings = findings.with_method(name, cycles=cycles)
    return replace(findings, memory=memory).with_warnings(*warnings)


def delegates_of(program: Any) -> list[Delegate]:
    """Each delegate once, however many calls share it."""
    by_index = {d.processed.index: d for plan in program.execution_plan for d in plan.delegates}
    return [delegate_in(program, each) for each in by_index.values()]


def planned_bytes(program: Any) -> int:
    """Each method has buffers of its own, but for the shared. The format leaves entry 0 unused."""
    shared = shared_arenas(program)
    return sum(shared.values()) + sum(
        size
        for plan in program.execution_plan
        for number, size in enumerate(plan.non_const_buffer_sizes)
        if number and number not in shared
    )


def unplanned_io_bytes(program: Any) -> int:
    return sum(
        size_of(tensor)
        for plan in program.execution_plan
        for tensor in _boundary(plan)
        if not tensor.allocation_info and not tensor.data_buffer_idx
    )


def float_io_bytes(program: Any) -> int:
    """An output may reuse the memory of an input, and such bytes count once."""
    total = 0
    for plan in program.execution_plan:
        ends: dict[int, int] = {}
        for buffer, start, size in sorted(
            (place.memory_id, place.memory_offset, size_of(tensor))
            for tensor in _boundary(plan)
            if (place := tensor.allocation_info) and is_float(tensor)
        ):
            counted_up_to = max(start, ends.get(buffer, 0))
            ends[buffer] = max(counted_up_to, start + size)
            total += ends[buffer] - counted_up_to
    return total


def _boundary(plan: Any) -> Iterator[Any]:
    values = (plan.values[index].val for index in {*plan.inputs, *plan.outputs})
    return (value for value in values if isinstance(value, schema.Tensor))


# `topk` sorts pairs of a value and a 64-bit index, one for each element of its dim.
_TOPK_PAIR_BYTES = 16
# What describes one argument while a kernel is looked up, on a 32-bit core.
_TENSOR_META_BYTES = 12


def kernel_temp_bytes(program: Any, has_scratch: bool) -> int:
    """Of the kernels that ExecuTorch comes with, only `topk` allocates while it runs."""
    running, loading = 0, 0
    for plan in program.execution_plan:
        for call in kernel_calls(plan):
            values = [plan.values[index].val for index in call.args]
            if op_of(plan, call) == "aten.topk.values":
                scores, _, dim, *_ = values
                running = max(running, _TOPK_PAIR_BYTES * (scores.sizes or [1])[dim.int_val])
            dims = sum(len(each.sizes) for each in values if isinstance(each, schema.Tensor))
            loading = max(loading, _TENSOR_META_BYTES * len(values) + dims)
    # Up to 1.4, loading a kernel fails if there is a temp allocator, and it is too small.
    if executorch_release() <= (1, 4) and (running or has_scratch):
        return max(running, loading)
    return running


def memory_of_program(program: Any, size: int, needs: DelegateMemory) -> Memory:
    planned, unplanned = planned_bytes(program), unplanned_io_bytes(program)
    ram, temp = None, kernel_temp_bytes(program, needs.scratch_bytes > 0)
    if needs.cache_bytes is not None and needs.sram_weight_bytes is not None:
        working = max(needs.scratch_bytes, temp) + needs.cache_bytes + needs.state_bytes
        ram = planned + unplanned + working + needs.sram_weight_bytes
    return Memory(
        **vars(needs),
        ram_bytes=ram,
        pte_bytes=size,
        planned_bytes=planned,
        float_io_bytes=float_io_bytes(program),
        unplanned_io_bytes=unplanned,
        kernel_temp_bytes=temp,
    )


# Add up what the device's operations cost: by module and source line, by kind of op, or by block.

# A block with more of the cycles than this is taken apart into its submodules.
_LARGEST_BLOCK = 1 / 3


def by_layer(costs: Sequence[LayerCost]) -> tuple[LayerCost, ...]:
    groups = _grouped(costs, lambda cost: cost.layer_key).values()
    return tuple(replace(max(each, key=lambda cost: cost.cycles), **_sums(each)) for each in groups)


def by_kind(costs: Sequence[LayerCost]) -> tuple[GroupCost, ...]:
    return _slowest_first(_grouped(costs, lambda cost: cost.op.strip("_")))


def by_block(costs: Sequence[LayerCost]) -> tuple[GroupCost, ...]:
    most = _LARGEST_BLOCK * sum(cost.cycles for cost in costs)

    def blocks(inside: Sequence[LayerCost], depth: int) -> Iterator[tuple[str, list[LayerCost]]]:
        groups = _grouped(inside, lambda cost: ".".join((cost.module or "").split(".")[:depth]))
        for path, own in groups.items():
            if sum(c.cycles for c in own) > most and any((c.module or "") != path for c in own):
                yield from blocks(own, depth + 1)
            else:
                yield module_name(path) or "outside any submodule", own

    return _slowest_first(dict(blocks(costs, 1)))


def _grouped(costs: Sequence[LayerCost], key: Callable[[LayerCost], T]) -> dict[T, list[LayerCost]]:
    groups: dict[T, list[LayerCost]] = {}
    for cost in costs:
        groups.setdefault(key(cost), []).append(cost)
    return groups


def _slowest_first(groups: Mapping[str, Sequence[LayerCost]]) -> tuple[GroupCost, ...]:
    found = (GroupCost(name=name, **_sums(own)) for name, own in groups.items())
    return tuple(sorted(found, key=lambda group: -group.cycles))


def _sums(costs: Sequence[LayerCost]) -> dict[str, Any]:
    waits = _grouped([cost for cost in costs if cost.cycles], lambda cost: cost.waits_for)
    return {
        "cycles": sum(cost.cycles for cost in costs),
        "sram_bytes": max(cost.sram_bytes for cost in costs),
        "weight_bytes": sum(cost.weight_bytes for cost in costs),
        "waits_for": max(waits, key=lambda each: sum(c.cycles for c in waits[each]), default=None),
    }
