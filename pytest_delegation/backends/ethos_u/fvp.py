"""Run a `.pte` on a Corstone FVP, Arm's simulator, through its semihosting runner."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...core.errors import DelegationSetupError, ToolError
from ...core.findings import ProgramTensor
from ...core.options import TIMEOUT_SETTING, Options
from ...execute.child import describe_exit, with_last_output
from ...execute.layouts import from_memory, to_memory
from ...execute.program import Program
from ...execute.runner import Runner
from ..target import Target


@dataclass(frozen=True)
class Corstone:
    executable: str
    macs: int
    board_prefix: str
    subsystem_prefix: str = ""
    parameters: tuple[str, ...] = ()


def corstone_for(name: str) -> Corstone:
    _, family, macs = name.split("-")
    if family != "u85":
        return Corstone(f"FVP_Corstone_SSE-300_Ethos-{family.upper()}", int(macs), "mps3_board.")
    return Corstone(
        "FVP_Corstone_SSE-320",
        int(macs),
        board_prefix="mps4_board.",
        subsystem_prefix="mps4_board.subsystem.",
        parameters=("vis_hdlcd.disable_visualisation=1", "mps4_board.uart0.unbuffered_output=1"),
    )


# A longer command line reaches the runner as no arguments at all.
_MAX_COMMAND_LINE = 254
_SECONDS_TO_STOP = 3
_GUIDE = (
    "Without pytest, the options are fvp and fvp_runner (--fvp, --fvp-runner). "
    "docs/guides/fvp.md in pytest-delegation has the steps."
)


@dataclass(frozen=True)
class Fvp:
    """The simulator and the firmware that it runs."""

    corstone: Corstone
    executable: Path
    elf: Path
    timeout: float

    @classmethod
    def locate(cls, target: Target, options: Options) -> Fvp:
        simulator = corstone_for(target.name)
        wanted = options.fvp.absolute() if options.fvp else simulator.executable
        if isinstance(wanted, Path) and wanted.is_dir():
            wanted /= simulator.executable
        executable = shutil.which(wanted)
        if executable is None:
            raise DelegationSetupError(
                f"The FVP simulator for {target.name} was not found, or is not executable: "
                f"{wanted}. Download it from Arm (ExecuTorch's examples/arm/setup.sh does), then "
                f"put it on PATH or give --delegation-fvp=PATH. {_GUIDE}"
            )
        runners = options.fvp_runners or {}
        elf = options.fvp_runner or runners.get(target.id) or runners.get(target.name)
        if elf is None or not elf.is_file():
            problem = f"{elf} does not exist" if elf else "is not set"
            release = " (1.4 or later, for the U65)" if "u65" in target.name else ""
            raise DelegationSetupError(
                f"The FVP runner ELF for {target.id} {problem}. Build it with ExecuTorch's "
                "backends/arm/scripts/build_executor_runner.sh --pte=semihosting"
                f"{release}, then give --delegation-fvp-runner=PATH or the ini key "
                f"delegation_fvp_runner. {_GUIDE}"
            )
        return cls(simulator, Path(executable).absolute(), elf.absolute(), options.timeout)

    def command(self, folder: Path, command_line: str) -> list[str]:
        board, subsystem = self.corstone.board_prefix, self.corstone.subsystem_prefix
        parameters = [
            f"{subsystem}ethosu.num_macs={self.corstone.macs}",
            f"{subsystem}ethosu.extra_args=--fast",
            f"{board}visualisation.disable-visualisation=1",
            f"{board}telnetterminal0.start_telnet=0",
            f"{board}uart0.out_file=-",
            f"{board}uart0.shutdown_on_eot=1",
            *self.corstone.parameters,
            f"{subsystem}cpu0.semihosting-enable=1",
            f"{subsystem}cpu0.semihosting-stack_base=0",
            f"{subsystem}cpu0.semihosting-heap_limit=0",
            f"{subsystem}cpu0.semihosting-cwd={folder}",
            f"{subsystem}cpu0.semihosting-cmd_line={command_line}",
        ]
        return [
            str(self.executable),
            *(word for parameter in parameters for word in ("-C", parameter)),
            *("-a", str(self.elf), "--timelimit", str(math.ceil(self.timeout))),
        ]


class FvpRunner(Runner):
    """Each call starts the simulator anew, so no state lasts."""

    name = "fvp"

    def __init__(self, fvp: Fvp, program: Program) -> None:
        _require_runnable(program)
        self._fvp, self._program = fvp, program

    def reset(self) -> None:
        """Every call begins in the initial state already."""

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        program = self._program
        names = [f"i{index}.bin" for index in range(len(inputs))]
        command_line = " -i ".join(["executor_runner -m program.pte -o out", *names])
        if len(command_line) > _MAX_COMMAND_LINE:
            raise ToolError(
                f"The runner's command line has no room for {len(inputs)} inputs. "
                'Merge some inputs, or use numerics="host".'
            )
        # A new folder per run keeps parallel cases apart, and holds no stale output.
        with tempfile.TemporaryDirectory(prefix="delegation-fvp-") as name:
            folder = Path(name).absolute()
            (folder / "program.pte").write_bytes(program.pte)
            for file, value, spec in zip(
                names, inputs, program.outline.inputs_of(method), strict=True
            ):
                (folder / file).write_bytes(_encode(value, spec))
            log = self._simulate(folder, command_line)
            return [
                _decode(folder / f"out-{index}.bin", spec, log) if spec else None
                for index, spec in enumerate(program.outline.outputs_of(method))
            ]

    def _simulate(self, folder: Path, command_line: str) -> str:
        with tempfile.TemporaryFile() as output:
            status = _run(
                self._fvp.command(folder, command_line), folder, output, self._fvp.timeout
            )
            output.seek(0)
            log = output.read().decode(errors="replace").replace("\r", "")
        self.log += log
        if failure := logged_failure(log):
            raise failure
        if status is None:
            problem = (
                f"timed out after {self._fvp.timeout:g} s. Raise {TIMEOUT_SETTING}, "
                "and check that the runner was built with --pte=semihosting."
            )
        elif status:
            problem = f"{describe_exit(status)}. Check that it is the FVP for this target."
        elif sign := missing_sign(log):
            problem = f"ended without printing {sign!r}. Build the runner with --pte=semihosting."
        else:
            return log
        message = with_last_output(f"The simulator {problem}", log)
        raise ToolError(message, inconclusive=status is None)


def _require_runnable(program: Program) -> None:
    from ...execute.arms_runner import method_run_by_arms_runner, why_not_on_arms_runner

    reason = why_not_on_arms_runner(program)
    if (first := method_run_by_arms_runner(program).name) != "forward":
        reason = f"Arm's runner runs only the first method, which is {first} and not forward"
    if reason:
        message = f'The simulator cannot run this program: {reason}. Use numerics="host".'
        raise ToolError(message, inconclusive=True)


def _run(command: list[str], folder: Path, output: Any, timeout: float) -> int | None:
    """The exit status, or None after a time-out. No process of the simulator's is left."""
    process = subprocess.Popen(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        # SIGTERM first: the macOS wrappers remove their container in a signal handler.
        for stop in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, stop)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)


def _encode(value: Any, spec: ProgramTensor | None) -> bytes:
    if spec is None:
        # The runner wants a file for each input, and ignores those that are no tensors.
        return bytes(4)
    return to_memory(value, spec.dim_order).view(torch.uint8).numpy().tobytes()


def _decode(file: Path, spec: ProgramTensor, log: str) -> Tensor:
    dtype = getattr(torch, spec.dtype)
    size = math.prod(spec.shape) * dtype.itemsize
    if not file.is_file():
        message = (
            f"The runner wrote no output file {file.name}. "
            "If the FVP runs in a container, set TMPDIR to a folder that it mounts."
        )
        raise ToolError(with_last_output(message, log))
    data = bytearray(file.read_bytes())
    if len(data) != size:
        raise ToolError(
            f"The runner's output file {file.name} has {len(data)} bytes, not {size}. "
            "Build the runner from the ExecuTorch release that is installed here."
        )
    elements = torch.frombuffer(data, dtype=dtype) if size else torch.empty(0, dtype=dtype)
    return from_memory(elements, spec.shape, spec.dim_order)


# Name the cause and the remedy of a failed run from the simulator's output.

_OUT_OF_TIME = r"CPU time has been exceeded"
_BUILD = "Rebuild the runner with"
_KNOWN_CONFIG = "Its build knows only some of Vela's own system configs, and none of yours."
_POOL = "--extra_build_flags=-DET_ARM_BAREMETAL"

# The first row that matches wins: one failure prints lines of the more general rows too.
_FAILURES = (
    (
        r"Missing operator",
        "The runner lacks a CPU kernel that the program needs.",
        f"{_BUILD} --select_ops_list set to the result's `kernels`.",
    ),
    (
        r"Failed to allocate scratch buffer",
        "The runner's NPU scratch pool is too small.",
        f"{_BUILD} {_POOL}_SCRATCH_TEMP_ALLOCATOR_POOL_SIZE=BYTES. ExecuTorch 1.1 overwrites that "
        "value: edit it in examples/arm/executor_runner/CMakeLists.txt there.",
    ),
    (
        r"Failed to allocate input file",
        "The runner's memory pool for the .pte and the input files is too small.",
        "Shrink the model or its inputs. From ExecuTorch 1.4.1, you can instead rebuild the runner "
        f"with {_POOL}_SEMIHOSTING_FILE_ALLOCATOR_POOL_SIZE=BYTES.",
    ),
    (
        r"Memory allocation failed",
        "The runner's memory pool is too small.",
        f"{_BUILD} {_POOL}_METHOD_ALLOCATOR_POOL_SIZE=BYTES.",
    ),
    (
        r"NPU config mismatch",
        "The simulated NPU or its MAC count is not the one that the program was compiled for.",
        "Use the FVP of this target's family, and a runner built for this target.",
    ),
    (
        r"input size \(\d+\) and tensor size \(\d+\) mismatch",
        "The runner expected an input of another size.",
        "Build the runner from the ExecuTorch release that is installed here.",
    ),
    (
        r"Wrong number of inputs|Not right number of parameters",
        "The runner did not get one input file per input of the program.",
        f"{_BUILD} --pte=semihosting, from the ExecuTorch release that is installed here.",
    ),
    (
        r"Hard fault",
        "The simulated CPU took a hard fault.",
        "Check that the runner was built for this target, system config and memory mode. "
        f"{_KNOWN_CONFIG}",
    ),
    (
        r"\[critical\](?!.*Op=4: Invalid data type, ifm=5 ofm=1\s*$)",
        "The simulated NPU reported an error.",
        "Check that the runner was built for this system config and memory mode. "
        f"{_KNOWN_CONFIG} If they agree, report the program to ExecuTorch.",
    ),
    (
        _OUT_OF_TIME,
        "The simulator reached its time limit.",
        f"Raise {TIMEOUT_SETTING}, and check that the runner was built with --pte=semihosting.",
    ),
    (
        r"libpython3[\d.]*\.so",
        "The simulator cannot find its Python library.",
        "Add the python/lib folder of the FVP's installation to LD_LIBRARY_PATH.",
    ),
    (
        r"cannot enable executable stack",
        "This glibc refuses a library of the simulator.",
        "Set GLIBC_TUNABLES=glibc.rtld.execstack=2, or run on a glibc before 2.41.",
    ),
    (
        r"assert failed|Assertion",
        "A check failed inside the runner.",
        "Build the runner from the ExecuTorch release that is installed here, for this target.",
    ),
    (
        r"^[EF][: ]",
        "The runner logged an error.",
        "Build the runner from the ExecuTorch release that is installed here, for this target.",
    ),
)
_HARMLESS = re.compile(r"Failed to initialize timing-adapter|Timing adapter has no effect")
_SIGNS_OF_SUCCESS = (r"Model run: 1\b", r"Program complete, exiting\.")


def logged_failure(log: str) -> ToolError | None:
    lines = [line for line in log.splitlines() if not _HARMLESS.search(line)]
    for pattern, cause, remedy in _FAILURES:
        if line := next((line for line in lines if re.search(pattern, line)), None):
            message = f"{cause}\n    {line.strip()[:300]}\n{remedy}"
            return ToolError(message, inconclusive=pattern == _OUT_OF_TIME)
    return None


def missing_sign(log: str) -> str | None:
    missing = (sign for sign in _SIGNS_OF_SUCCESS if not re.search(sign, log))
    return next((sign.removesuffix(r"\b").replace("\\", "") for sign in missing), None)
