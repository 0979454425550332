"""Run Arm's prebuilt firmware on QEMU's Corstone-300, with our interpreter as the NPU.

QEMU models the Cortex-M55 and no NPU. So a debugger stops the firmware wherever the Ethos-U driver
would touch a register. All above that is Arm's own code: the driver, the runtime and its kernels.
"""

from __future__ import annotations

import mmap
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from enum import IntEnum
from pathlib import Path

from ...core.errors import DelegationSetupError, ToolError
from ...core.options import TIMEOUT_SETTING
from ..child import Child, with_last_output
from ..npu.interpreter import NpuProgram, Slot, run
from ..npu.memory import SCRATCH
from ..npu.stream import npu_of
from ..program import Program
from ..runner import RunFailed
from . import prebuilt
from .base import CannotTake, Firmware, Inference, output_sizes
from .gdb import LR, PC, SP, Debugger
from .process import supervised


class Function(IntEnum):
    """Addresses in the one build of the firmware that `prebuilt.locate` accepts."""

    RunInferenceHandler = 0x76C0
    RunInference = 0xA144
    LogMemoryUsage = 0xA33C
    LogTensorInfo = 0x9B78
    ethosu_dev_soft_reset = 0x9104
    ethosu_dev_verify_optimizer_config = 0x9260
    ethosu_invoke_async = 0x8A58
    ethosu_dev_run_command_stream = 0x9010
    ethosu_dev_handle_interrupt = 0x90C0
    arm_ethosu_npu_irq_handler = 0x8488
    platform_release = 0x8140
    # Each of these loops for ever.
    DefaultHandler = 0x64DC
    Default_Handler = 0x81AC
    et_pal_abort = 0x435A8
    abort = 0x537C0


# The board's DDR is a sparse file that both sides map, since GDB's packets are slow for megabytes.
_DDR_AT, _DDR_SIZE = 0x6000_0000, 2**31
_ARGUMENTS = (
    *("-M", "mps3-an547,memory-backend=ddr"),
    *("-object", f"memory-backend-file,id=ddr,size={_DDR_SIZE},mem-path=ddr,share=on"),
    # With these, QEMU opens no window and no port.
    *("-S", "-display", "none", "-monitor", "none", "-nic", "none", "-gdb", "stdio"),
    *("-serial", "file:uart"),
    # Recording is the one mode in which QEMU tells how many instructions it has run.
    *("-icount", "shift=0,rr=record,rrfile=replay"),
)


class Qemu(Firmware):
    name = "qemu"
    keeps_state = True
    most_calls = 3

    def __init__(self, target: str, child: Child) -> None:
        """`child` runs the interpreter, and has the time-out."""
        if (executable := shutil.which("qemu-system-arm")) is None:
            raise DelegationSetupError(
                'numerics="qemu" needs qemu-system-arm on PATH. '
                "Install it with: apt install qemu-system-arm (on macOS: brew install qemu)"
            )
        self.executable, self.image = Path(executable).absolute(), prebuilt.locate(300)
        self._target, self._child = target, child

    def fingerprint(self) -> object:
        """The firmware is always the same file."""
        stat = self.executable.stat()
        return str(self.executable), stat.st_size, stat.st_mtime_ns

    def infer(
        self, program: Program, calls: Sequence[Sequence[bytes]]
    ) -> Generator[Inference, None, None]:
        prebuilt.require_runnable(program)
        sizes = output_sizes(program)
        with self.booted(program.pte) as board:
            for inputs in calls:
                board.write(prebuilt.INPUTS_AT, b"".join(inputs))
                log = board.run_once()
                self.log += log
                if failure := prebuilt.logged_failure(log) or board.failure:
                    raise failure
                memory = board.read(prebuilt.OUTPUTS_AT, sum(sizes))
                outputs, figures = prebuilt.inference_in(log, memory, sizes, self.name)
                yield Inference(outputs, replace(figures, cpu_instructions=board.instructions))

    @contextmanager
    def booted(self, pte: bytes) -> Iterator[Board]:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="delegation-")))
            file = stack.enter_context((folder / "ddr").open("w+b"))
            file.truncate(_DDR_SIZE)
            ddr = stack.enter_context(mmap.mmap(file.fileno(), _DDR_SIZE))
            errors = stack.enter_context((folder / "errors").open("w+", errors="replace"))
            command = [str(self.executable), *_ARGUMENTS, "-kernel", str(self.image)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(supervised(command, cwd=folder, stderr=errors, **pipes))
            assert process.stdin is not None
            assert process.stdout is not None
            timeout = self._child.timeout
            try:
                cpu = Debugger(process.stdin, process.stdout, time.monotonic() + timeout)
                board = Board(cpu, ddr, folder / "uart", self._target, self._child)
                board.write(prebuilt.PROGRAM_AT, pte)
                yield board
            except TimeoutError:
                message = f"QEMU timed out after {timeout:g} s. Raise {TIMEOUT_SETTING}."
                raise ToolError(message, inconclusive=True) from None
            except EOFError:
                errors.seek(0)
                message = "QEMU ended early. It must be release 6.0 or later, with mps3-an547."
                raise ToolError(
                    with_last_output(message, errors.read()), inconclusive=True
                ) from None


class Board:
    """The running firmware."""

    def __init__(
        self, cpu: Debugger, ddr: mmap.mmap, uart: Path, target: str, child: Child
    ) -> None:
        self._cpu, self._ddr, self._uart, self._target, self._child = cpu, ddr, uart, target, child
        # How many the CPU ran in the last inference.
        self.instructions = 0
        # Why the last run did not get to its end, if the log may not say so.
        self.failure: ToolError | None = None
        self._printed = 0
        # The registers with which the firmware has called `RunInferenceHandler`.
        self._call: dict[int, int] = {}
        # Where that function and `RunInference` return to.
        self._end = self._end_of_inference = -1
        # The firmware's object whose methods `RunInference` and `LogMemoryUsage` are.
        self._model = 0
        cpu.stop_at(*set(Function) - {Function.arm_ethosu_npu_irq_handler, Function.LogMemoryUsage})

    def read(self, address: int, size: int) -> bytes:
        return self._ddr[address - _DDR_AT : address - _DDR_AT + size]

    def write(self, address: int, content: bytes) -> None:
        self._ddr[address - _DDR_AT : address - _DDR_AT + len(content)] = content

    def run_once(self) -> str:
        """Run one inference, and give what the firmware has printed since the last."""
        self._cpu.deadline = time.monotonic() + self._child.timeout
        # The firmware would end after its first inference. It is sent back for another.
        for register, value in self._call.items():
            self._cpu.set_register(register, value)
        while (address := self._cpu.resume()) not in (self._end, Function.platform_release):
            self._serve(address)
            if self.failure:
                break
        if address == self._end:
            # Left alone, the firmware would print its pools' peaks only as it ends.
            for register, value in {0: self._model, LR: address | 1}.items():
                self._cpu.set_register(register, value)
            self._cpu.set_register(PC, Function.LogMemoryUsage)
            self._cpu.resume()
        log = self._uart.read_bytes()[self._printed :]
        self._printed += len(log)
        return log.decode(errors="replace").replace("\r", "")

    def _serve(self, address: int) -> None:
        cpu = self._cpu
        match address:
            case Function.RunInferenceHandler:
                self._call = {number: cpu.register(number) for number in (0, SP, LR, PC)}
                self._end = cpu.return_address()
                cpu.stop_at(self._end)
                cpu.step()
            case Function.RunInference:
                self._model, self._end_of_inference = cpu.register(0), cpu.return_address()
                self.instructions = -self._instructions_so_far()
                cpu.stop_at(self._end_of_inference)
                cpu.step()
            case self._end_of_inference:
                self.instructions += self._instructions_so_far()
                cpu.step()
            case Function.LogTensorInfo:
                # It crashes on a tensor without dims.
                cpu.return_with(0)
            case Function.ethosu_dev_soft_reset:
                cpu.return_with(0)
            case Function.ethosu_dev_verify_optimizer_config:
                cpu.return_with(npu_of(cpu.register(1)).name == self._target)
            case Function.ethosu_invoke_async:
                self._run_commands()
                cpu.step()
            case Function.ethosu_dev_run_command_stream:
                # The commands have run, so the NPU's interrupt follows at once.
                cpu.set_register(PC, Function.arm_ethosu_npu_irq_handler)
            case Function.ethosu_dev_handle_interrupt:
                cpu.return_with(True)
            case _:
                self.failure = RunFailed("The firmware aborts.", is_certain=True)

    def _instructions_so_far(self) -> int:
        reply = self._cpu.monitor("info replay")
        if not (count := re.search(r"instruction count = (\d+)", reply)):
            raise ToolError(f"This QEMU counts no instructions: {reply}", inconclusive=True)
        return int(count[1])

    def _run_commands(self) -> None:
        """Do the NPU's work, from the arguments of `ethosu_invoke_async`.

        This firmware has no fast scratch memory, so the interpreter keeps its own.
        """
        cpu = self._cpu
        commands = self.read(cpu.register(1), cpu.register(2))
        weights_at, _, scratch_at, _ = cpu.words(cpu.register(3), 4)
        weights_size, scratch_size = cpu.words(cpu.words(cpu.register(SP), 1)[0], 2)
        scratch = (Slot(SCRATCH, 0, scratch_size),)
        weights, before = self.read(weights_at, weights_size), self.read(scratch_at, scratch_size)
        program = NpuProgram(commands, weights, scratch_size, scratch, scratch)
        outcome = self._child.call("The NPU's commands", run, program, [before])
        if outcome.unknown:
            self.failure = CannotTake("The NPU's interpreter", f"it has {outcome.unknown}")
        elif outcome.fault:
            self.failure = RunFailed(outcome.fault, is_certain=True)
        else:
            self.write(scratch_at, outcome.outputs[0])
