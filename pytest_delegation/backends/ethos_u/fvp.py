"""Run a `.pte` on a Corstone FVP, through Arm's semihosting runner."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import signal
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...inputs.dim_order import from_memory, to_memory
from ...isolation.child import describe_exit, with_last_output
from ...records.errors import DelegationSetupError, ToolError
from ...records.result import ProgramTensor
from ...records.settings import TIMEOUT_SETTING, Settings
from ..protocol import Serialized, Target
from .corstone import Corstone, corstone_for
from .fvp_log import logged_failure, missing_sign

# A longer command line reaches the runner as no arguments at all.
_MAX_COMMAND_LINE = 254
_SECONDS_TO_STOP = 3
_GUIDE = (
    "Without pytest, the options are fvp and fvp_runner (--fvp, --fvp-runner). "
    "docs/fvp.md in pytest-delegation has the steps."
)


@dataclass
class FvpRunner:
    simulator: Corstone
    executable: Path
    elf: Path
    timeout: float
    log: str = field(default="", init=False)

    @classmethod
    def locate(cls, target: Target, settings: Settings) -> FvpRunner:
        simulator = corstone_for(target.name)
        wanted = settings.fvp or simulator.executable
        if settings.fvp and settings.fvp.is_dir():
            wanted = settings.fvp / simulator.executable
        executable = shutil.which(wanted)
        if executable is None:
            raise DelegationSetupError(
                f"The FVP simulator for {target.name} was not found, or is not executable: "
                f"{wanted}. Download it from Arm (ExecuTorch's examples/arm/setup.sh does), then "
                f"put it on PATH or give --delegation-fvp=PATH. {_GUIDE}"
            )
        elf = settings.runner_for(target.id, target.name)
        if elf is None or not elf.is_file():
            problem = f"{elf} does not exist" if elf else "is not set"
            release = " (1.4 or later, for the U65)" if "u65" in target.name else ""
            raise DelegationSetupError(
                f"The FVP runner ELF for {target.id} {problem}. Build it with ExecuTorch's "
                "backends/arm/scripts/build_executor_runner.sh --pte=semihosting"
                f"{release}, then give --delegation-fvp-runner=PATH or the ini key "
                f"delegation_fvp_runner. {_GUIDE}"
            )
        return cls(simulator, Path(executable).absolute(), elf, settings.timeout)

    def __call__(self, program: Serialized, inputs: list[Any]) -> list[Any]:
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
            for file, value, spec in zip(names, inputs, program.inputs, strict=True):
                (folder / file).write_bytes(_encode(value, spec))
            log = self._simulate(folder, command_line)
            return [
                _decode(folder / f"out-{index}.bin", spec, log) if spec else None
                for index, spec in enumerate(program.outputs)
            ]

    def _command(self, folder: Path, command_line: str) -> list[str]:
        board, subsystem = self.simulator.board_prefix, self.simulator.subsystem_prefix
        parameters = [
            f"{subsystem}ethosu.num_macs={self.simulator.macs}",
            f"{subsystem}ethosu.extra_args=--fast",
            f"{board}visualisation.disable-visualisation=1",
            f"{board}telnetterminal0.start_telnet=0",
            f"{board}uart0.out_file=-",
            f"{board}uart0.shutdown_on_eot=1",
            *self.simulator.parameters,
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

    def _simulate(self, folder: Path, command_line: str) -> str:
        with tempfile.TemporaryFile() as output:
            status = _run(self._command(folder, command_line), folder, output, self.timeout)
            output.seek(0)
            log = output.read().decode(errors="replace").replace("\r", "")
        self.log += log
        if failure := logged_failure(log):
            raise ToolError(failure, inconclusive=TIMEOUT_SETTING in failure)
        if status is None:
            problem = (
                f"timed out after {self.timeout:g} s. Raise {TIMEOUT_SETTING}, "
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
