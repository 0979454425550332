"""Name the cause and the remedy of a failed run from the simulator's output."""

import re

from ...records.settings import TIMEOUT_SETTING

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
        r"CPU time has been exceeded",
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


def logged_failure(log: str) -> str | None:
    lines = [line for line in log.splitlines() if not _HARMLESS.search(line)]
    for pattern, cause, remedy in _FAILURES:
        if line := next((line for line in lines if re.search(pattern, line)), None):
            return f"{cause}\n    {line.strip()[:300]}\n{remedy}"
    return None


def missing_sign(log: str) -> str | None:
    missing = (sign for sign in _SIGNS_OF_SUCCESS if not re.search(sign, log))
    return next((sign.removesuffix(r"\b").replace("\\", "") for sign in missing), None)
