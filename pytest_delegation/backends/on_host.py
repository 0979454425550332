"""Run a finished program on the host, whichever backend made it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from importlib.util import find_spec
from itertools import product
from typing import Any

import numpy as np
from executorch.exir import schema

from ..core.errors import MissingData
from ..execute import pte
from ..execute.child import Child
from ..execute.compare import compare
from ..execute.emulator import Cpu, Emulator, OtherRoundingCpu
from ..execute.npu.interpreter import weights_of
from ..execute.npu.memory import Array
from ..execute.program import Program
from ..execute.runner import KernelFailed, NotRunnable, RunFailed, Runner, Trace
from ..execute.runtime import RuntimeRunner, kernels_of_runtime, require_backends
from ..upstream.arm import convolutions_in_int64
from . import ethos_u, vgf
from .cortex_m.roles import role_on_unknown_core
from .cortex_m.shapes import order_of_weights
from .ethos_u.commands import HostNpu
from .ethos_u.payload import read_program
from .roles import ChecksSteps, Role, Step
from .target import Call


def host_runner(program: Program, child: Child, cpu: Cpu | None = None) -> Runner:
    """Raises `NotRunnable` for what the host lacks. The inputs of a call have to fit its method.

    `cpu` computes the kernels of a program for Arm. Any other program runs on the host's runtime.
    """
    file = program.file
    if lacks_data(file):
        raise NotRunnable("weights in a .ptd file that does not lie beside it")
    backends = {each.id for plan in file.program.execution_plan for each in plan.delegates}
    has_cmsis_kernels = any(name.startswith("cortex_m::") for name in pte.kernels(file.program))
    if ethos_u.BACKEND_ID in backends or has_cmsis_kernels:
        if others := sorted(backends - {ethos_u.BACKEND_ID}):
            raise NotRunnable(f"a delegate of {others[0]} beside Arm's")
        return _ArmEmulator(file, child, cpu or Cpu(), "commands" if backends else "reference ops")
    if vgf.BACKEND_ID in backends and find_spec("emulation_layer"):
        child = child.with_variables(vgf.emulation_variables())
    if program.ptds:
        raise NotRunnable("weights in a .ptd file, which only Arm's programs can have here")
    for kernel in missing_kernels(file.program):
        raise NotRunnable(f"the kernel {kernel}, which the ExecuTorch runtime here lacks")
    require_backends(child, backends)
    return RuntimeRunner(child, program)


class _ArmEmulator(Emulator):
    def __init__(self, file: pte.File, child: Child, cpu: Cpu, name: str) -> None:
        self.name, self._npu = name, HostNpu(child)
        kernels = pte.kernels(file.program)
        self._convolves = any(each.startswith("cortex_m::") and "conv" in each for each in kernels)
        super().__init__(file, self._npu.load, cpu)

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        self._npu.operations = 0
        with convolutions_in_int64() if self._convolves else nullcontext():
            outputs = super().run(method, inputs)
        self.trace = Trace(npu_operations=self._npu.operations)
        return outputs


def integer_weights(program: Program, child: Child) -> Iterator[Array]:
    """An Ethos-U's and CMSIS-NN's, in PyTorch's order of dims. Other delegates hide theirs."""
    file = program.file
    for plan in file.program.execution_plan:
        for delegate in plan.delegates:
            if delegate.id == ethos_u.BACKEND_ID:
                payload = file.program.backend_delegate_data[delegate.processed.index].data
                loaded = read_program(payload, file.named_data)
                yield from child.call("The NPU's commands", weights_of, *loaded)
        for call in pte.kernel_calls(plan):
            if order := order_of_weights(pte.op_of(plan, call)):
                value = plan.values[call.args[1]].val
                if not value.allocation_info and (stored := file.stored_bytes(value)):
                    in_memory = [value.sizes[dim] for dim in value.dim_order]
                    weights = np.frombuffer(stored, np.int8).reshape(in_memory)
                    yield weights.transpose(np.argsort(value.dim_order)).transpose(order)


def lacks_data(file: pte.File) -> bool:
    """Whether the file refers to weights that are in none of the files that were read with it."""
    program = file.program
    try:
        for plan in program.execution_plan:
            for value in plan.values:
                if isinstance(value.val, schema.Tensor):
                    file.stored_bytes(value.val)
            for delegate in plan.delegates:
                if delegate.id == ethos_u.BACKEND_ID:
                    payload = program.backend_delegate_data[delegate.processed.index].data
                    read_program(payload, file.named_data)
    except MissingData:
        return True
    return False


# The values that flip in a real run are some of those that flip in ours, and flips can cancel.
_ROUNDING_MARGIN = 2
_ROUNDING_SEEDS = (0, 1)


def rounding_limits(program: Program, child: Child, calls: Sequence[Call]) -> list[list[float]]:
    """For each call and output, how far a CPU that rounds its floats otherwise can move it.

    A float op rounds by how its tensors lie in memory. A quantize op after it turns that into
    whole steps, and the delegates pass those on. So the program is run again, rounding otherwise.
    """

    def outputs_on(cpu: Cpu) -> list[list[Any]]:
        host = host_runner(program, child, cpu)
        return [host.run(call.method, call.inputs) for call in calls]

    usual = outputs_on(Cpu())
    others = [usual]
    for seed, sign in product(_ROUNDING_SEEDS, (1, -1)):
        # A float that is cast to an index can become an invalid one.
        with suppress(RunFailed, KernelFailed):
            others.append(outputs_on(OtherRoundingCpu(seed, sign)))
    return [
        [
            _ROUNDING_MARGIN * max(_movement(value, run[call][output]) for run in others)
            for output, value in enumerate(outputs)
        ]
        for call, outputs in enumerate(usual)
    ]


def _movement(usual: Any, other: Any) -> float:
    """An output that changes its shape or becomes NaN sets no limit."""
    largest = compare(usual, other).largest
    return largest if math.isfinite(largest) else 0.0


# The wheel lacks the first, and `role_on` has the rule for the others, which every program has.
NOT_IN_THE_WHEEL = (
    "cortex_m::",
    "quantized_decomposed::quantize_per_tensor.out",
    "quantized_decomposed::dequantize_per_tensor.out",
)


def missing_kernels(program: Any) -> tuple[str, ...]:
    wanted = [name for name in pte.kernels(program) if not name.startswith(NOT_IN_THE_WHEEL)]
    present = kernels_of_runtime() if wanted else ()
    return tuple(name for name in wanted if name not in present)


class AnyArmDevice(ChecksSteps):
    """A device that takes any delegate, and knows the rules that hold on any core."""

    def why_foreign(self, backend_id: str, compile_specs: Sequence[Any]) -> str | None:
        return None

    def role_of(self, step: Step) -> Role:
        return role_on_unknown_core(step)
