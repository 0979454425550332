"""The cores on which a kernel call of a serialized program can run.

A program does not name its core. But CMSIS-NN has three versions of its kernels (scalar, DSP and
MVE), and the backend prepares a call's arguments for one of them.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Graph

from ...core.errors import DamagedProgram
from ...core.findings import ProgramTensor
from ...upstream.blame import call_out
from ..roles import Step
from ..target import require_release

# Positions among the arguments of `quantized_linear`.
_WEIGHTS, _BIAS, _KERNEL_SUM, _INPUT_OFFSET, _FILTER_OFFSET = 1, 2, 3, 4, 5
_WITH_SCRATCH = ("conv2d", "avg_pool2d", "batch_matmul")


def why_not_on(core: str, step: Step, all_cores: Sequence[str]) -> str | None:
    if (problem := _problem(core, step)) is None:
        return None
    suited = [other for other in all_cores if _problem(other, step) is None]
    return (
        f"it was made for another core: {problem}\n"
        f"This call can run on {', '.join(suited) or 'no core'}\n"
        "Lower the model again, and give CortexMPassManager this target_config: "
        f'CortexMTargetConfig.from_target_string("{core}")'
    )


def _problem(core: str, step: Step) -> str | None:
    name = step.op.split(".")[1]
    if name == "quantized_linear":
        return _of_linear(core, step)
    return _of_scratch(core, name, step) if any(part in name for part in _WITH_SCRATCH) else None


def require_known_call(step: Step) -> None:
    """Refuse a call whose arguments are not where the installed ExecuTorch has them."""
    import executorch.backends.cortex_m.ops.operators  # noqa: F401

    kernel = getattr(getattr(torch.ops.cortex_m, step.op.split(".")[1], None), "out", None)
    declared = [str(argument.type) for argument in kernel._schema.arguments] if kernel else []
    kinds = {"Tensor": ProgramTensor, "int": int, "List[int]": list}
    fits = len(declared) == len(step.arguments) and all(
        isinstance(value, kinds.get(kind, object))
        for value, kind in zip(step.arguments, declared, strict=True)
    )
    if not fits:
        raise DamagedProgram(f"the installed ExecuTorch has no {step.op} with these arguments")


def has_mve(core: str) -> bool:
    return bool(_kernel_version(core).name == "MVE")


def _kernel_version(core: str) -> Any:
    require_release(core, (1, 6))
    from executorch.backends.cortex_m.target_config import CortexMTargetConfig

    return CortexMTargetConfig.from_target_string(core).backend


def _of_linear(core: str, step: Step) -> str | None:
    has_sums = step.arguments[_KERNEL_SUM] is not None
    if has_mve(core):
        return None if has_sums else f"the kernel for {core} needs kernel_sum, and gets none"
    if has_sums and step.arguments[_BIAS] is None and _sums_hold_a_bias(step):
        return f"its bias is folded into kernel_sum, which the kernel for {core} ignores"
    return None


def _sums_hold_a_bias(step: Step) -> bool:
    """Without a bias, each kernel sum is the input's offset times the sum of a row of weights."""
    if not {_WEIGHTS, _KERNEL_SUM} <= step.constants.keys():
        return True
    sums = np.frombuffer(step.constants[_KERNEL_SUM], np.int32)
    weights = np.frombuffer(step.constants[_WEIGHTS], np.int8).reshape(len(sums), -1)
    rows = (weights.astype(np.int64) + step.arguments[_FILTER_OFFSET]).sum(1)
    return bool((sums != rows * step.arguments[_INPUT_OFFSET]).any())


def _of_scratch(core: str, name: str, step: Step) -> str | None:
    version = _kernel_version(core)
    from executorch.backends.cortex_m.passes.scratch_buffer_sizes import (
        required_cmsis_nn_buffer_sizes,
    )
    from executorch.exir.dialects._ops import ops

    # The backend works the sizes out from a node of a graph, so the call is made into one.
    graph = Graph()

    def as_argument(value: Any) -> Any:
        if not isinstance(value, ProgramTensor):
            return value
        node = graph.placeholder("tensor")
        node.meta["val"] = torch.empty(value.shape, device="meta")
        return node

    *arguments, result = step.arguments
    op = getattr(ops.edge.cortex_m, name).default
    call = graph.call_function(op, tuple(map(as_argument, arguments)))
    call.meta["val"] = torch.empty(result.shape, device="meta")
    needs = call_out(required_cmsis_nn_buffer_sizes, call, version)
    for need, buffer in zip(needs, arguments[-len(needs) :], strict=True):
        if (has := math.prod(buffer.shape)) < need:
            return f"its scratch buffer has {has:,} bytes, and the kernel for {core} needs {need:,}"
    return None
