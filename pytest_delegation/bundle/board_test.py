"""The `.bpte` with which Arm's runner tests a board, and the tolerances that it needs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..backends.on_host import HostProgram, rounding_limits
from ..graphs import pte
from ..graphs.bpte import Vector
from ..isolation.child import Child
from ..numerics.alone import seeded_inputs
from ..numerics.file_boundary import conversions_of
from ..runtime.arms_runner import method_run_by_arms_runner, why_not_on_arms_runner
from ..runtime.calls import Finished, KernelFailed, NotRunnable, RunFailed

# The runner's build takes 0 for "not set", and then uses 0.01.
_RTOL = 1e-6
# For a float output without steps, as a share of its largest value.
_FLOAT_SHARE = 1e-4


@dataclass(frozen=True)
class BoardTest:
    """The runner makes the first call of `method`, and compares floats within these."""

    method: str
    atol: float
    rtol: float
    vectors: list[Vector]


def why_no_board_test(program: Finished) -> str | None:
    """Why Arm's runner could never pass the program, or would pass it with a dead NPU."""
    plan = method_run_by_arms_runner(program)
    first = f"Arm's runner tests only the first method, {plan.name}, which"
    outputs = [pte.tensor_of(plan.values[index].val) for index in plan.outputs]
    if not outputs or None in outputs:
        return f"{first} returns something else than tensors"
    if not (plan.delegates or any(op.name.startswith("cortex_m::") for op in plan.operators)):
        return f"{first} runs nothing on the device"
    return why_not_on_arms_runner(program)


def board_test(program: Finished, child: Child, example: Mapping[str, list[Any]]) -> BoardTest:
    """`example` has the inputs of some methods. Raises `NotRunnable` if the host cannot run it."""
    host, plan = HostProgram(program, child), method_run_by_arms_runner(program)
    vectors = _golden_vectors(program, host, example)
    tested = next(each for each in vectors if each.method == plan.name)
    conversions = conversions_of(program.file.program, plan, "output")
    (rounding,) = rounding_limits(program, child, [(plan.name, tested.inputs)])
    # By float output: what shows a single wrong step, and what another CPU's rounding can do.
    finest, needed = [], [0.0]
    for output, conversion, limit in zip(tested.outputs, conversions, rounding, strict=True):
        if output.is_floating_point() and output.numel():
            largest = float(output.nan_to_num(0.0, 0.0, 0.0).abs().max())
            finest.append(conversion.scale / 2 if conversion else _FLOAT_SHARE * largest)
            needed.append(limit if conversion else max(limit, finest[-1]))
    atol = max(min(finest, default=0.0), *needed) or _RTOL
    return BoardTest(plan.name, float(f"{atol:.3g}"), _RTOL, vectors)


def _golden_vectors(
    program: Finished, host: HostProgram, example: Mapping[str, list[Any]]
) -> list[Vector]:
    """None of the user's data but the example goes in, since the bundle is handed on."""
    parsed, vectors = program.file.program, []
    for plan in pte.computing_plans(parsed):
        calls: Sequence[list[Any]] = seeded_inputs(parsed, plan)
        # A board runs the first vector only, and an example of zeros would prove little.
        if (own := example.get(plan.name)) is not None:
            varies = any(isinstance(x, Tensor) and bool(x.min() < x.max()) for x in own)
            calls = [own, calls[0]] if varies else [calls[0], own]
        found: list[Vector] = []
        for inputs in calls:
            host.reset()
            # A made-up value can be no valid index.
            with suppress(*(() if inputs is own else (RunFailed, KernelFailed))):
                found.append(Vector(plan.name, inputs, host.run(plan.name, inputs)))
        if not found:
            raise NotRunnable(f"a method {plan.name} that takes none of the made-up inputs")
        vectors += found[:2]
    # A method without outputs returns None, and leaves nothing to compare.
    vectors = [each for each in vectors if any(output is not None for output in each.outputs)]
    for vector in vectors:
        if not all(isinstance(x, Tensor | int | float) for x in (*vector.inputs, *vector.outputs)):
            raise NotRunnable("an input or output that is no tensor or number")
    return vectors
