"""Run a `.pte` on the host's ExecuTorch runtime."""

from typing import Any

from ..isolation.child import Child
from ..numerics.dim_order import from_memory, to_memory
from .protocol import Serialized


def run_on_runtime(child: Child, program: Serialized, inputs: list[Any]) -> list[Any]:
    dense = [
        from_memory(to_memory(value, spec.dim_order), spec.shape, spec.dim_order) if spec else value
        for value, spec in zip(inputs, program.inputs, strict=True)
    ]
    return child.call("The ExecuTorch runtime", _execute, program.pte, dense)


def _execute(pte: bytes, inputs: list[Any]) -> list[Any]:
    """Runs in the child."""
    # The first import registers the quantized kernels with the runtime.
    import executorch.runtime
    from executorch.kernels import quantized  # noqa: F401

    program = executorch.runtime.Runtime.get().load_program(pte)
    return list(program.load_method("forward").execute(inputs))
