"""Run each CPU op of a serialized program on its real kernel, which ExecuTorch's wheel has.

PyTorch computes an op in any dim order, so comparing numbers on the host does not show a kernel
that refuses one or ignores it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..graphs import pte
from ..graphs.dataflow import fault_of
from ..graphs.memory_order import described_orders
from ..graphs.pte_flow import KernelCall
from ..isolation.child import Child
from ..records.result import DeviceFault, FaultKind
from .kernel_trial import KernelTrial, Refusal
from .runtime import kernels_of_runtime

# The wheel lacks the first, and `role_on` has the rule for the others, which every program has.
_NOT_RUN = (
    "cortex_m::",
    "quantized_decomposed::quantize_per_tensor.out",
    "quantized_decomposed::dequantize_per_tensor.out",
)
# Their results are random, or their arguments name a dim order or strides.
_NOT_COMPARED = (
    "aten::rand",
    "aten::native_dropout",
    "aten::empty",
    "aten::as_strided",
    "dim_order_ops::",
)


def missing_kernels(program: Any) -> tuple[str, ...]:
    wanted = [name for name in pte.kernels(program) if not name.startswith(_NOT_RUN)]
    present = kernels_of_runtime() if wanted else ()
    return tuple(name for name in wanted if name not in present)


def faults_on_real_kernels(
    program: Any, calls: Sequence[KernelCall], missing: Sequence[str], child: Child
) -> list[DeviceFault]:
    calls = [c for c in calls if not c.kernel.startswith(_NOT_RUN) and c.kernel not in missing]
    if not calls:
        return []
    # The child lacks a kernel that the user's own code has loaded.
    in_child = child.call("The ExecuTorch runtime", kernels_of_runtime)
    faults = []
    # An unrolled loop makes the same call many times.
    known: dict[str, tuple[FaultKind, str] | None] = {}
    for op, name, plan, instruction in (call for call in calls if call.kernel in in_child):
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
    if one.shape != other.shape:
        return False
    # A sum over another order of the same numbers rounds differently.
    error = 1e-3 if one.element_size() > 2 else 5e-2
    if one.is_floating_point() or one.is_complex():
        return torch.allclose(one, other, rtol=error, atol=error, equal_nan=True)
    return torch.equal(one, other)
