"""Run a finished program on the host, whichever backend made it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any

from executorch.exir import schema

from ..errors import MissingData
from ..graphs import pte
from ..isolation.child import Child
from ..placement.kernels import missing_kernels
from ..runtime.calls import Finished, NotRunnable
from ..runtime.host import RuntimeProgram, runtime_has
from ..runtime.loaded import LoadedMethod, load_methods
from .cortex_m.reference_ops import convolutions_in_int64
from .ethos_u import target as ethos_u
from .ethos_u.delegate import HostNpu
from .ethos_u.payload import read_program
from .vgf import target as vgf


class HostProgram:
    """Its state lasts from call to call.

    Raises `NotRunnable` for what the host lacks, and `RunFailed` for a fault of the program.
    """

    def __init__(self, program: Finished, child: Child) -> None:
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
        self._methods = load_methods(self._file, self._npu.load)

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
