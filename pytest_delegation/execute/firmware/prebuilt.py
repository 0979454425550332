"""Arm's prebuilt firmware: where it lies, what it can take, and what its log says.

It is the inference runner of Arm's ML Embedded Evaluation Kit, from the package mlia-ethos-u. It
finds the program and the inputs at fixed addresses, and leaves the outputs at another.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from itertools import accumulate, pairwise
from pathlib import Path

from ...core.errors import DelegationSetupError, ToolError
from ...core.findings import FirmwareRun
from ..child import with_last_output
from ..layouts import size_in_bytes
from ..program import Program
from ..runner import RunFailed
from .base import METHOD, CannotTake, Inference

PROGRAM_AT, INPUTS_AT, OUTPUTS_AT = 0x9000_0000, 0x9200_0000, 0x9300_0000
_MOST_IO_BYTES = 2**24
# The ExecuTorch that it was built from.
RELEASE = (1, 1)
TITLE = "Arm's prebuilt firmware"
INSTALL = 'pip install "pytest-delegation[corstone]"'

# By Corstone: its NPU, and the file's SHA-256. `qemu.py` knows addresses in the first file.
_IMAGES = {
    300: ("U55", "59dd86b81d47a076fbd6ef0c970e8a5b6d3bc82608da32dfd38ac00de4877f5c"),
    320: ("U85", "081640840d4e38448e708f8495e88f30f42fd86714bc0fb4ea8306184f56598f"),
}
_PATH = (
    "mlia/resources/backends/applications/"
    "inference_runner-sse-{}-26.03.0-executorch-ethos-{}-Default-noTA/mlek_inference_runner.axf"
)


def locate(corstone: int) -> Path:
    npu, sha256 = _IMAGES[corstone]
    try:
        path = Path(str(distribution("mlia-ethos-u").locate_file(_PATH.format(corstone, npu))))
    except PackageNotFoundError:
        raise DelegationSetupError(f"{TITLE} is missing. Install it with: {INSTALL}") from None
    if not path.is_file() or _sha256(path) != sha256:
        raise DelegationSetupError(
            f"The installed mlia-ethos-u lacks the build of {TITLE} that this release knows. "
            f"Remove it with pip uninstall mlia-ethos-u, and then run: {INSTALL}"
        )
    return path


@cache
def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def require_runnable(program: Program) -> None:
    from ..arms_runner import why_not_as_forward

    reason = why_not_as_forward(program) or _why_not_in_its_memory(program)
    if reason := reason or _why_too_old(program):
        raise CannotTake(TITLE, reason)


def _why_too_old(program: Program) -> str | None:
    """The log tells of the kernels that it lacks or refuses, and not of those that are wrong."""
    from .. import pte
    from ..old_kernels import fault_in_release

    parsed = program.outline.program
    plan = pte.plan_named(parsed, METHOD)
    for call in pte.kernel_calls(plan):
        if fault := fault_in_release(RELEASE, parsed, plan, call):
            return f"it is too old for {pte.op_of(plan, call)} ({fault.splitlines()[0]})"
    return None


def _why_not_in_its_memory(program: Program) -> str | None:
    if len(program.pte) > INPUTS_AT - PROGRAM_AT:
        return f"the .pte has {len(program.pte):,} bytes, and the firmware has room for 32 MiB"
    file = program.outline
    for side, tensors in (("inputs", file.inputs_of(METHOD)), ("outputs", file.outputs_of(METHOD))):
        if None in tensors:
            return f"one of its {side} is no tensor"
        if (size := sum(size_in_bytes(each) for each in tensors if each)) > _MOST_IO_BYTES:
            return f"its {side} have {size:,} bytes, and the firmware has room for 16 MiB"
    return None


# Lines by which the firmware shows a limit of its own.
_LIMITS = {
    r"Missing operator|kernel '.*' not found": "it lacks a kernel",
    r"Expected \d+ ?args": "it is too old for the arguments that a kernel has now",
    r"Failed to allocate|allocation failed": "its pools, of 2 and 32 MiB, are too small",
    r"Expect input tensor to be 3-D or 4-D": "it is too old for a convolution in three dims",
    r"basic_string::erase": "it crashes as it prints the shape of a tensor without dims",
    r"vela_read: error|Input \d+ expected Integer": "it is too old for this Ethos-U delegate",
}
_ERROR = re.compile(
    r"^(?:[EF] \[ExecuTorch[^]]*\]|ERROR -|E:|Exception| *what\(\):) *(.*)", re.MULTILINE
)


def logged_failure(log: str) -> ToolError | None:
    """A `RunFailed` is the program's fault."""
    errors = [line.strip()[:300] for line in _ERROR.findall(log)]
    for pattern, limit in _LIMITS.items():
        if line := next((each for each in errors if re.search(pattern, each)), None):
            return CannotTake(TITLE, f"{limit} ({line})")
    return RunFailed("\n".join(errors[:2]), is_certain=True) if errors else None


def inference_in(log: str, memory: bytes, sizes: Sequence[int], runner: str) -> Inference:
    """`log` is that of one inference without an error, and `memory` is what lies at OUTPUTS_AT."""
    if f"{len(sizes)} output tensor/s worth {sum(sizes)} bytes copied" not in log:
        message = f"{TITLE} ended without writing the {sum(sizes):,} bytes of the outputs."
        raise ToolError(with_last_output(message, log), inconclusive=True)
    figures = FirmwareRun(
        runner=runner,
        method_pool_bytes=_number_after(r"Method memory: Used: \d+; Peak: ", log),
        temp_pool_bytes=_number_after(r"Temp memory: Used: \d+; Peak: ", log),
        # The counter stays at zero where no NPU is modelled.
        npu_cycles=_number_after(r"NPU TOTAL: ", log) or None,
    )
    return Inference([memory[a:b] for a, b in pairwise(accumulate(sizes, initial=0))], figures)


def _number_after(pattern: str, log: str) -> int | None:
    found = re.findall(rf"{pattern}(\d+)", log)
    return int(found[-1]) if found else None
