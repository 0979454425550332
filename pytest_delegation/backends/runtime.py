"""Run a `.pte` on the host's ExecuTorch runtime."""

from typing import Any

from ..inputs.dim_order import from_memory, to_memory
from ..isolation.blame import call_out
from ..isolation.child import Child
from ..numerics.calls import Call
from .protocol import Serialized


def run_on_runtime(child: Child, program: Serialized, calls: list[list[Any]]) -> list[Call]:
    dense = [
        [
            from_memory(to_memory(x, spec.dim_order), spec.shape, spec.dim_order) if spec else x
            for x, spec in zip(inputs, program.inputs, strict=True)
        ]
        for inputs in calls
    ]
    return list(map(Call, child.call("The ExecuTorch runtime", _execute, program.pte, dense)))


def _execute(pte: bytes, calls: list[list[Any]]) -> list[list[Any]]:
    """Runs in the child."""
    # The first import registers the quantized kernels with the runtime.
    import executorch.runtime
    from executorch.kernels import quantized  # noqa: F401

    program = call_out(executorch.runtime.Runtime.get().load_program, pte)
    method = call_out(program.load_method, "forward")
    return [list(call_out(method.execute, inputs)) for inputs in calls]
