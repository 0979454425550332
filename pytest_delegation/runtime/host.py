"""Run a `.pte` on the host's ExecuTorch runtime."""

import math
from typing import Any

from ..errors import ToolError
from ..inputs.layouts import in_dim_order
from ..isolation.blame import call_out
from ..isolation.child import Child
from .calls import Call, Serialized


def run_on_runtime(child: Child, program: Serialized, calls: list[list[Any]]) -> list[Call]:
    for inputs in calls:
        _require_room(program, inputs)
    dense = [
        [
            in_dim_order(x, spec.dim_order) if spec else x
            for x, spec in zip(inputs, program.findings.program_inputs, strict=True)
        ]
        for inputs in calls
    ]
    return list(map(Call, child.call("The ExecuTorch runtime", _execute, program.pte, dense)))


def _require_room(program: Serialized, inputs: list[Any]) -> None:
    for position, (x, spec) in enumerate(zip(inputs, program.findings.program_inputs, strict=True)):
        if spec and x.numel() > math.prod(spec.shape):
            raise ToolError(
                f"The .pte has room for input {position} up to shape {spec.shape}, and its dynamic "
                f"shapes promise {tuple(x.shape)}. Lowering narrowed the range, so lower the max.",
                transient=False,
            )


def runtime_has(child: Child, backend_id: str) -> bool:
    """Whether the backend is built in, and finds the libraries and devices that it needs."""
    return child.call("The ExecuTorch runtime", _is_available, backend_id)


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


def _execute(pte: bytes, calls: list[list[Any]]) -> list[list[Any]]:
    """Runs in the child."""
    program = call_out(load_runtime().load_program, pte)
    method = call_out(program.load_method, "forward")
    return [list(call_out(method.execute, inputs)) for inputs in calls]


def _try_executing(pte: bytes) -> list[Any] | str:
    """Runs in the child. It returns the error, because raising one costs a new child."""
    program = call_out(load_runtime().load_program, pte)
    method = call_out(program.load_method, "forward")
    try:
        return list(method.execute([]))
    except RuntimeError as error:
        return str(error)
