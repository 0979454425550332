"""Run a `.pte` on the host's ExecuTorch runtime."""

import math
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..core.errors import ToolError
from ..core.findings import ProgramTensor
from ..upstream.blame import call_out
from ..upstream.export_script import flatc_found
from .child import Child, with_last_output
from .layouts import in_dim_order
from .program import Program
from .runner import NotRunnable, RunFailed, Runner


class RuntimeRunner(Runner):
    """The program stays loaded in the child, so that its state lasts from call to call."""

    name = "runtime"

    def __init__(self, child: Child, program: Program) -> None:
        self._child, self._program = child, program
        self.reset()

    def reset(self) -> None:
        self._key = uuid.uuid4().hex
        self._call(_load, self._key, self._program.pte)

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        specs = self._program.outline.inputs_of(method)
        dense = [_as_taken(n, *pair) for n, pair in enumerate(zip(inputs, specs, strict=True))]
        outputs: list[Any] | None = self._call(_run_loaded, self._key, method, dense)
        if outputs is None:
            # The child has crashed since, and the caller has been told so.
            self.reset()
            outputs = self._call(_run_loaded, self._key, method, dense)
        return outputs

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            result = self._child.call("The ExecuTorch runtime", function, *args)
        except ToolError as error:
            if error.inconclusive:
                raise
            raise RunFailed(str(error), transient=error.transient) from None
        if isinstance(result, _Refusal):
            words = with_last_output(f"The ExecuTorch runtime: {result.error}", self._child.output)
            if result.is_of_loading:
                raise NotRunnable(f"a part that does not load here. {words}")
            raise RunFailed(words)
        return result


def _as_taken(position: int, value: Any, spec: ProgramTensor | None) -> Any:
    if spec and value.numel() > math.prod(spec.shape):
        raise ToolError(
            f"The .pte has room for input {position} up to shape {spec.shape}, and its dynamic "
            f"shapes promise {tuple(value.shape)}. Lowering narrowed the range, so lower the max.",
            transient=False,
        )
    return in_dim_order(value, spec.dim_order) if spec else value


class _Refusal(NamedTuple):
    """The child returns this, because raising an error costs a new child."""

    error: str
    is_of_loading: bool


# In the child: the key of the program that was loaded last, with that program and its methods.
_loaded: dict[str, tuple[Any, dict[str, Any]]] = {}


def _load(key: str, pte: bytes) -> _Refusal | None:
    """Runs in the child."""
    _loaded.clear()
    try:
        program = call_out(load_runtime().load_program, pte)
        _loaded[key] = program, {name: program.load_method(name) for name in program.method_names}
    except RuntimeError as error:
        return _Refusal(str(error), is_of_loading=True)
    return None


def _run_loaded(key: str, method: str, inputs: list[Any]) -> list[Any] | _Refusal | None:
    """Runs in the child."""
    if key not in _loaded:
        return None
    _, methods = _loaded[key]
    try:
        return list(call_out(methods[method].execute, inputs))
    except RuntimeError as error:
        return _Refusal(str(error), is_of_loading=False)


def runtime_has(child: Child, backend_id: str) -> bool:
    """Whether the backend is built in, and finds the libraries and devices that it needs."""
    return child.call("The ExecuTorch runtime", _is_available, backend_id)


def require_backends(child: Child, backend_ids: Iterable[str]) -> None:
    for backend in sorted(backend_ids):
        if not runtime_has(child, backend):
            raise NotRunnable(f"a delegate of {backend}, which the runtime here cannot run")


def try_on_runtime(child: Child, pte: bytes) -> list[Any] | str:
    """Run a program without inputs. Gives its outputs, or the runtime's error."""
    return child.call("The ExecuTorch runtime", _try_executing, pte)


def kernels_of_runtime() -> frozenset[str]:
    """The kernels in this process. The user's code may have loaded more than the wheel has."""
    return frozenset(load_runtime().operator_registry.operator_names)


def load_runtime() -> Any:
    # The kernels' library links against the runtime's, and registers the quantized kernels with it.
    import executorch.runtime
    from executorch.kernels import quantized  # noqa: F401

    return executorch.runtime.Runtime.get()


def _is_available(backend_id: str) -> bool:
    """Runs in the child."""
    return bool(call_out(load_runtime().backend_registry.is_available, backend_id))


def _try_executing(pte: bytes) -> list[Any] | str:
    """Runs in the child. It returns the error, because raising one costs a new child."""
    program = call_out(load_runtime().load_program, pte)
    method = call_out(program.load_method, "forward")
    try:
        return list(method.execute([]))
    except RuntimeError as error:
        return str(error)


def to_executorch(edge: Any, *, shares_buffers: bool = False) -> Any:
    """The `ExecutorchProgramManager`. Serializing changes the edge program in place."""
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes import MemoryPlanningPass

    # A quantize op on the CPU needs its kernel. Arm's quantizer loads it, but may not have run.
    load_runtime()
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True),
        emit_mutable_buffer_names=True,
    )
    with flatc_found():
        return call_out(edge.to_executorch, config if shares_buffers else None)
