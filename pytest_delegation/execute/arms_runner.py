"""What Arm's `arm_executor_runner` can run. It serves both the FVP and a board's `.bpte`."""

from typing import Any

from executorch.exir import schema

from . import pte
from .program import Program


def method_run_by_arms_runner(program: Program) -> Any:
    """The runner calls only the first method. ExecuTorch sorts the methods by name."""
    return program.outline.program.execution_plan[0]


def why_not_as_forward(program: Program) -> str | None:
    if (first := method_run_by_arms_runner(program).name) != "forward":
        return f"Arm's runner runs only the first method, which is {first} and not forward"
    return why_not_on_arms_runner(program)


def why_not_on_arms_runner(program: Program) -> str | None:
    if program.ptds:
        return "the program has weights in a .ptd file, which Arm's runner does not load"
    plan = method_run_by_arms_runner(program)
    # A view has no memory of its own, and gets that of its source.
    calls = pte.kernel_calls(plan)
    views = {call.args[-1] for call in calls if "et_view" in pte.op_of(plan, call)}
    for index in set(plan.outputs) - views - set(plan.inputs):
        value = plan.values[index].val
        if isinstance(value, schema.Tensor) and not (
            value.allocation_info or value.data_buffer_idx
        ):
            return "an output has no planned memory, and Arm's runner provides none"
    return None
