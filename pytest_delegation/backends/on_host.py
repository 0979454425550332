"""Run a finished program on the host, whichever backend made it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from executorch.exir import schema
from torch import Tensor

from ..errors import MissingData
from ..findings import DeviceFault
from ..graphs import pte
from ..isolation.child import Child
from ..npu.interpreter import weights_of
from ..npu.memory import Array
from ..placement.instructions import Origins, read_method
from ..placement.kernels import faults_on_real_kernels, missing_kernels
from ..placement.roles import ChecksSteps, Role, Step
from ..runtime.calls import Finished, KernelFailed, MethodCall, NotRunnable, RunFailed
from ..runtime.cpu import Cpu, OtherRoundingCpu
from ..runtime.host import RuntimeProgram, runtime_has
from ..runtime.loaded import LoadedMethod, load_methods
from .cortex_m.reference_ops import convolutions_in_int64
from .cortex_m.roles import role_on_unknown_core
from .cortex_m.shapes import order_of_weights
from .ethos_u import target as ethos_u
from .ethos_u.delegate import HostNpu
from .ethos_u.payload import read_program
from .vgf import target as vgf


class HostProgram:
    """Its state lasts from call to call.

    Raises `NotRunnable` for what the host lacks, and `RunFailed` for a fault of the program.
    """

    def __init__(self, program: Finished, child: Child, cpu: Cpu | None = None) -> None:
        """`cpu` computes the kernels of a program for Arm. Any other runs on the host's runtime."""
        self._cpu = cpu or Cpu()
        self._file = file = program.file
        if lacks_data(file):
            raise NotRunnable("weights in a .ptd file that does not lie beside it")
        backends = {each.id for plan in file.program.execution_plan for each in plan.delegates}
        kernels = pte.kernels(file.program)
        self._npu = HostNpu(child)
        self._methods: dict[str, LoadedMethod] = {}
        self._runtime: RuntimeProgram | None = None
        self._convolves = any(name.startswith("cortex_m::") and "conv" in name for name in kernels)
        # What a report calls it.
        self.runner = "commands" if ethos_u.BACKEND_ID in backends else "reference ops"
        if ethos_u.BACKEND_ID in backends or any(n.startswith("cortex_m::") for n in kernels):
            if others := sorted(backends - {ethos_u.BACKEND_ID}):
                raise NotRunnable(f"a delegate of {others[0]} beside Arm's")
        else:
            self.runner, self._runtime = "runtime", _on_runtime(program, backends, child)
        self.reset()

    @property
    def npu_operations(self) -> int:
        """How many the last call ran."""
        return self._npu.operations

    def reset(self) -> None:
        """Go back to the state in which the device starts."""
        if self._runtime:
            self._runtime.reset()
            return
        self._methods = load_methods(self._file, self._npu.load, self._cpu)

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        """The inputs have to fit the method, which `pte.why_not_taken` tells."""
        if self._runtime:
            plan = pte.plan_named(self._file.program, method)
            specs = [pte.tensor_of(plan.values[index].val) for index in plan.inputs]
            return self._runtime.run(method, inputs, specs)
        self._npu.operations = 0
        widened: AbstractContextManager[Any] = nullcontext()
        with convolutions_in_int64() if self._convolves else widened:
            return self._methods[method](inputs)


def _on_runtime(program: Finished, backends: set[str], child: Child) -> RuntimeProgram:
    if vgf.BACKEND_ID in backends and find_spec("emulation_layer"):
        child = child.with_variables(vgf.emulation_variables())
    if program.ptds:
        raise NotRunnable("weights in a .ptd file, which only Arm's programs can have here")
    for kernel in missing_kernels(program.file.program):
        raise NotRunnable(f"the kernel {kernel}, which the ExecuTorch runtime here lacks")
    for backend in sorted(backends):
        if not runtime_has(child, backend):
            raise NotRunnable(f"a delegate of {backend}, which the runtime here cannot run")
    return RuntimeProgram(program.pte, child)


class _AnyArmDevice(ChecksSteps):
    """It takes each delegate as it comes, and knows the rules that hold on any core."""

    def why_foreign(self, backend_id: str, compile_specs: Sequence[Any]) -> str | None:
        return None

    def role_of(self, step: Step) -> Role:
        return role_on_unknown_core(step)


def kernel_faults(program: Finished, child: Child) -> list[DeviceFault]:
    """The kernel calls that a device would refuse or get wrong, though PyTorch computes them."""
    parsed, faults = program.file.program, []
    for plan in pte.computing_plans(parsed):
        origins = Origins(program.graphs.get(plan.name), Path.cwd())
        method = read_method(parsed, plan, _AnyArmDevice(), origins, program.file.named_data)
        faults += [replace(each, method=plan.name) for node in method.flow for each in node.faults]
        faults += faults_on_real_kernels(parsed, method.kernel_calls, (), child)
    return faults


def integer_weights(program: Finished, child: Child) -> Iterator[Array]:
    """An Ethos-U's and CMSIS-NN's, in PyTorch's order of dims. Other delegates hide theirs."""
    file = program.file
    for plan in file.program.execution_plan:
        for delegate in plan.delegates:
            if delegate.id == ethos_u.BACKEND_ID:
                payload = file.program.backend_delegate_data[delegate.processed.index].data
                loaded = read_program(payload, file.named_data)
                yield from child.call("The NPU's commands", weights_of, *loaded)
        for call in (c for c in pte.instructions(plan) if isinstance(c, schema.KernelCall)):
            if order := order_of_weights(pte.op_of(plan, call)):
                value = plan.values[call.args[1]].val
                if not value.allocation_info and (stored := file.stored_bytes(value)):
                    in_memory = [value.sizes[dim] for dim in value.dim_order]
                    weights = np.frombuffer(stored, np.int8).reshape(in_memory)
                    yield weights.transpose(np.argsort(value.dim_order)).transpose(order)


def lacks_data(file: pte.File) -> bool:
    """Whether it refers to weights that are in none of the files that were read with it."""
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


def rounding_limits(
    program: Finished, child: Child, calls: Sequence[MethodCall]
) -> list[list[float]]:
    """For each call and output, how far a CPU that rounds its floats otherwise can move it.

    A float op rounds by how its tensors lie in memory. A quantize op after it turns that into
    whole steps, and the delegates pass those on. So the program is run again, rounding otherwise.
    """

    def outputs_on(cpu: Cpu) -> list[list[Any]]:
        host = HostProgram(program, child, cpu)
        return [host.run(*call) for call in calls]

    usual = outputs_on(Cpu())
    others = [usual]
    for seed, sign in product(_ROUNDING_SEEDS, (1, -1)):
        # A float that is cast to an index can become an invalid one.
        with suppress(RunFailed, KernelFailed):
            others.append(outputs_on(OtherRoundingCpu(seed, sign)))
    return [
        [
            _ROUNDING_MARGIN * max(_distance(value, run[call][output]) for run in others)
            for output, value in enumerate(outputs)
        ]
        for call, outputs in enumerate(usual)
    ]


def _distance(one: Any, other: Any) -> float:
    if not isinstance(one, Tensor) or not one.numel() or one.shape != other.shape:
        return 0.0
    return float((one.double().nan_to_num() - other.double().nan_to_num()).abs().max())
