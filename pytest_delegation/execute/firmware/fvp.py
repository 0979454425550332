"""Run a `.pte` on a Corstone FVP, Arm's simulator: in the prebuilt firmware, or in the user's."""

from __future__ import annotations

import math
import re
import shutil
import subprocess
import tempfile
from abc import abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import DelegationSetupError, ToolError
from ...core.findings import FirmwareRun
from ...core.options import TIMEOUT_SETTING, Options
from ..child import describe_exit, with_last_output
from ..layouts import size_in_bytes
from ..program import Program
from . import prebuilt
from .base import METHOD, CannotTake, Firmware, Inference, output_sizes
from .process import supervised


@dataclass(frozen=True)
class Corstone:
    executable: str
    macs: int
    # Which of Arm's prebuilt firmware runs on it, if any does.
    prebuilt: int | None
    board_prefix: str
    subsystem_prefix: str = ""
    parameters: tuple[str, ...] = ()


def corstone_for(name: str) -> Corstone:
    _, family, macs = name.split("-")
    if family != "u85":
        executable = f"FVP_Corstone_SSE-300_Ethos-{family.upper()}"
        return Corstone(executable, int(macs), 300 if family == "u55" else None, "mps3_board.")
    return Corstone(
        "FVP_Corstone_SSE-320",
        int(macs),
        prebuilt=320,
        board_prefix="mps4_board.",
        subsystem_prefix="mps4_board.subsystem.",
        parameters=("vis_hdlcd.disable_visualisation=1", "mps4_board.uart0.unbuffered_output=1"),
    )


# A longer command line reaches the runner as no arguments at all.
_MAX_COMMAND_LINE = 254
_GUIDE = (
    "Without pytest, the options are fvp and fvp_runner (--fvp, --fvp-runner). "
    "docs/guides/firmware.md in pytest-delegation has the steps."
)


def find_fvp(npu: str, board_id: str, options: Options) -> Fvp:
    corstone = corstone_for(npu)
    wanted = options.fvp.absolute() if options.fvp else corstone.executable
    if isinstance(wanted, Path) and wanted.is_dir():
        wanted /= corstone.executable
    if (found := shutil.which(wanted)) is None:
        raise DelegationSetupError(
            f"The FVP simulator for {npu} was not found, or is not executable: "
            f"{wanted}. Download it from Arm (ExecuTorch's examples/arm/setup.sh does), then "
            f"put it on PATH or give --delegation-fvp=PATH. {_GUIDE}"
        )
    executable, runners = Path(found).absolute(), options.fvp_runners or {}
    elf = options.fvp_runner or runners.get(board_id) or runners.get(npu)
    if elf is None and corstone.prebuilt:
        return WithPrebuilt(corstone, executable, prebuilt.locate(corstone.prebuilt), options)
    if elf is None or not elf.is_file():
        problem = f"{elf} does not exist" if elf else "is not set, and Arm publishes none for a U65"
        release = " (1.4 or later, for the U65)" if "u65" in npu else ""
        raise DelegationSetupError(
            f"The FVP runner ELF for {board_id} {problem}. Build it with ExecuTorch's "
            "backends/arm/scripts/build_executor_runner.sh --pte=semihosting"
            f"{release}, then give --delegation-fvp-runner=PATH or the ini key "
            f"delegation_fvp_runner. {_GUIDE}"
        )
    return WithExecutorRunner(corstone, executable, elf.absolute(), options)


class Fvp(Firmware):
    name = "fvp"

    def __init__(self, corstone: Corstone, executable: Path, elf: Path, options: Options) -> None:
        self.corstone, self.executable, self.elf = corstone, executable, elf
        self._timeout = options.timeout

    def infer(
        self, program: Program, calls: Sequence[Sequence[bytes]]
    ) -> Generator[Inference, None, None]:
        for inputs in calls:
            # A new folder per run keeps parallel cases apart, and holds no stale output.
            with tempfile.TemporaryDirectory(prefix="delegation-fvp-") as name:
                folder = Path(name).absolute()
                (folder / "program.pte").write_bytes(program.pte)
                inference = self._infer_in(folder, program, inputs)
            yield inference

    @abstractmethod
    def _infer_in(self, folder: Path, program: Program, inputs: Sequence[bytes]) -> Inference: ...

    @abstractmethod
    def _failure_in(self, log: str) -> ToolError | None: ...

    def _simulate(self, folder: Path, parameters: Sequence[str], *arguments: str) -> str:
        """The log of a run without an error. `parameters` are those of the subsystem."""
        board, subsystem = self.corstone.board_prefix, self.corstone.subsystem_prefix
        settings = [
            f"{board}visualisation.disable-visualisation=1",
            f"{board}telnetterminal0.start_telnet=0",
            f"{board}uart0.out_file=-",
            f"{board}uart0.shutdown_on_eot=1",
            *self.corstone.parameters,
            *(subsystem + each for each in (f"ethosu.num_macs={self.corstone.macs}", *parameters)),
        ]
        command = [
            str(self.executable),
            *(word for setting in settings for word in ("-C", setting)),
            *("-a", str(self.elf), "--timelimit", str(math.ceil(self._timeout)), *arguments),
        ]
        with tempfile.TemporaryFile() as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            with supervised(command, cwd=folder, **streams) as process:
                try:
                    status = process.wait(self._timeout)
                except subprocess.TimeoutExpired:
                    status = None
            output.seek(0)
            log = output.read().decode(errors="replace").replace("\r", "")
        self.log += log
        if failure := self._failure_in(log):
            raise failure
        if status == 0:
            return log
        if status is None:
            problem = (
                f"timed out after {self._timeout:g} s. Raise {TIMEOUT_SETTING}. "
                "A runner of your own must be built with --pte=semihosting."
            )
        else:
            problem = f"{describe_exit(status)}. Check that it is the FVP for this target."
        message = with_last_output(f"The simulator {problem}", log)
        raise ToolError(message, inconclusive=status is None)


class WithPrebuilt(Fvp):
    """The simulator itself loads the files into memory, and dumps the outputs as it ends."""

    def _infer_in(self, folder: Path, program: Program, inputs: Sequence[bytes]) -> Inference:
        prebuilt.require_runnable(program)
        sizes, cpu = output_sizes(program), f"{self.corstone.subsystem_prefix}cpu0"
        (folder / "inputs.bin").write_bytes(b"".join(inputs))
        dump = folder / "outputs.bin"
        # Without --fast, the NPU's model counts cycles.
        log = self._simulate(
            folder,
            (),
            *("--data", f"{folder / 'program.pte'}@{prebuilt.PROGRAM_AT:#x}"),
            *("--data", f"{folder / 'inputs.bin'}@{prebuilt.INPUTS_AT:#x}"),
            *("--dump", f"{cpu}={dump}@Memory:{prebuilt.OUTPUTS_AT:#x},{sum(sizes)}"),
        )
        return prebuilt.inference_in(log, _written(dump, sum(sizes), log), sizes, self.name)

    def _failure_in(self, log: str) -> ToolError | None:
        return logged_failure(log, _OF_THE_SIMULATOR) or prebuilt.logged_failure(log)


class WithExecutorRunner(Fvp):
    """ExecuTorch's `arm_executor_runner` reads and writes the host's files by semihosting."""

    def _infer_in(self, folder: Path, program: Program, inputs: Sequence[bytes]) -> Inference:
        from ..arms_runner import why_not_as_forward

        names = [f"i{index}.bin" for index in range(len(inputs))]
        command_line = " -i ".join(["executor_runner -m program.pte -o out", *names])
        reason = why_not_as_forward(program)
        if len(command_line) > _MAX_COMMAND_LINE:
            reason = f"the runner's command line has no room for {len(inputs)} inputs"
        if reason:
            raise CannotTake("The simulator", reason)
        for name, content in zip(names, inputs, strict=True):
            # The runner wants a file for each input, and ignores those that are no tensors.
            (folder / name).write_bytes(content or bytes(4))
        semihosting = ("enable=1", "stack_base=0", "heap_limit=0", f"cwd={folder}")
        parameters = [f"cpu0.semihosting-{x}" for x in (*semihosting, f"cmd_line={command_line}")]
        log = self._simulate(folder, ["ethosu.extra_args=--fast", *parameters])
        if sign := missing_sign(log):
            problem = f"ended without printing {sign!r}. Build the runner with --pte=semihosting."
            raise ToolError(with_last_output(f"The simulator {problem}", log))
        outputs = [
            _written(folder / f"out-{index}.bin", size_in_bytes(spec), log) if spec else b""
            for index, spec in enumerate(program.outline.outputs_of(METHOD))
        ]
        return Inference(outputs, FirmwareRun(runner=self.name))

    def _failure_in(self, log: str) -> ToolError | None:
        return logged_failure(log, (*_OF_THE_RUNNER, *_OF_THE_SIMULATOR, *_OF_ANY_RUNNER))


def _written(file: Path, size: int, log: str) -> bytes:
    if not file.is_file():
        message = (
            f"The simulator wrote no output file {file.name}. "
            "If it runs in a container, set TMPDIR to a folder that it mounts."
        )
        raise ToolError(with_last_output(message, log))
    if len(data := file.read_bytes()) != size:
        raise ToolError(
            f"The output file {file.name} has {len(data)} bytes, not {size}. A runner of your own "
            "must be built from the ExecuTorch release that is installed here."
        )
    return data


# Name the cause and the remedy of a failed run, from the output of the simulator and the runner.

_OUT_OF_TIME = r"CPU time has been exceeded"
_BUILD = "Rebuild the runner with"
_KNOWN_CONFIG = "Its build knows only some of Vela's own system configs, and none of yours."
_POOL = "--extra_build_flags=-DET_ARM_BAREMETAL"

# The first row that matches wins: one failure prints lines of the more general rows too.
_OF_THE_RUNNER = (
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
)
_OF_THE_SIMULATOR = (
    (
        r"\[critical\](?!.*Op=4: Invalid data type, ifm=5 ofm=1\s*$)",
        "The simulated NPU reported an error.",
        "Check that the runner was built for this system config and memory mode. "
        f"{_KNOWN_CONFIG} If they agree, report the program to ExecuTorch.",
    ),
    (
        _OUT_OF_TIME,
        "The simulator reached its time limit.",
        f"Raise {TIMEOUT_SETTING}. A runner of your own must be built with --pte=semihosting.",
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
)
_OF_ANY_RUNNER = (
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


def logged_failure(log: str, rows: Sequence[tuple[str, str, str]]) -> ToolError | None:
    lines = [line for line in log.splitlines() if not _HARMLESS.search(line)]
    for pattern, cause, remedy in rows:
        if line := next((line for line in lines if re.search(pattern, line)), None):
            message = f"{cause}\n    {line.strip()[:300]}\n{remedy}"
            return ToolError(message, inconclusive=pattern == _OUT_OF_TIME)
    return None


def missing_sign(log: str) -> str | None:
    missing = (sign for sign in _SIGNS_OF_SUCCESS if not re.search(sign, log))
    return next((sign.removesuffix(r"\b").replace("\\", "") for sign in missing), None)
