"""What `load` returns: a finished program that users call on the host."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backends.on_host import AnyArmDevice, host_runner
from ..build.finished import open_or_refuse
from ..core.errors import DelegationSetupError, ToolError, require_known
from ..core.findings import DeviceFault, ProgramTensor
from ..core.options import Options
from ..execute import pte
from ..execute.child import Child
from ..execute.program import Program, damage_refused
from ..execute.runner import NotRunnable, RunFailed
from ..model.example import as_tensor
from ..upstream.blame import bugs_as_internal_errors
from .placement.instructions import Origins, read_method
from .placement.kernels import faults_on_real_kernels


class LoadedProgram:
    """Call it as you would call the model. Its state lasts from call to call.

    It takes and gives tensors with the shapes and dtypes that the file declares, in any strides.
    """

    def __init__(self, given: Any) -> None:
        self._program = open_or_refuse(given)
        # Native code runs there, so that a damaged file cannot end the caller's process.
        child = Child(Options.timeout)
        weakref.finalize(self, child.close)
        # All calls share that process, and the program's memory.
        self._lock = threading.Lock()
        with self._errors_explained():
            self._host = host_runner(self._program, child)
            # The host's own runtime has the real kernels, and refuses such a call itself.
            is_emulated = self._host.name != "runtime"
            self._faults = _kernel_faults(self._program, child) if is_emulated else []

    @property
    def methods(self) -> tuple[str, ...]:
        return tuple(plan.name for plan in self._program.file.program.execution_plan)

    def inputs(self, method: str = "forward") -> tuple[ProgramTensor | None, ...]:
        """Each input's `shape`, `dtype`, `dim_order` and, if recorded, `scale` and `zero_point`."""
        return self._program.file.inputs_of(self._plan(method).name)

    def outputs(self, method: str = "forward") -> tuple[ProgramTensor | None, ...]:
        return self._program.file.outputs_of(self._plan(method).name)

    def __call__(self, *inputs: Any) -> Any:
        return self.run("forward", *inputs)

    def run(self, method: str, *inputs: Any) -> Any:
        """One output comes as a tensor, and any other number of them as a tuple."""
        values = list(map(as_tensor, inputs))
        if problem := pte.why_not_taken(self._plan(method), values):
            raise DelegationSetupError(f"The call does not fit {self._program.name}: {problem}.")
        if fault := next((each for each in self._faults if each.method == method), None):
            raise DelegationSetupError(
                f"{self._program.name} would not work on the device, so the host gives no results "
                f"for it. At {fault.title}: {fault.problem}."
            )
        with self._lock, self._errors_explained():
            outputs = self._host.run(method, values)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _plan(self, method: str) -> Any:
        name = require_known("method", method, self.methods)
        return pte.plan_named(self._program.file.program, name)

    @contextmanager
    def _errors_explained(self) -> Iterator[None]:
        name = self._program.name
        try:
            with bugs_as_internal_errors(), damage_refused(self._program.path or name):
                yield
        except NotRunnable as error:
            raise DelegationSetupError(
                f"{name} cannot run on the host: it has {error.need}."
            ) from None
        except RunFailed as error:
            raise DelegationSetupError(
                f"{name} failed as it ran. It is damaged or compiled wrongly, or this input is "
                f"not valid for it. {error}"
            ) from None
        except ToolError as error:
            raise DelegationSetupError(f"{name} could not be run. {error}") from None


def _kernel_faults(program: Program, child: Child) -> list[DeviceFault]:
    """The kernel calls that a device would refuse or get wrong, though PyTorch computes them."""
    parsed, faults = program.file.program, []
    for plan in pte.computing_plans(parsed):
        origins = Origins(program.graphs.get(plan.name), Path.cwd())
        method = read_method(parsed, plan, AnyArmDevice(), origins, program.file.named_data)
        faults += [replace(each, method=plan.name) for node in method.flow for each in node.faults]
        faults += faults_on_real_kernels(parsed, method.kernel_calls, (), child)
    return faults
