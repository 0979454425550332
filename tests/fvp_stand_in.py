"""A stand-in for a Corstone FVP: it takes the FVP's arguments, and runs Arm's firmware on QEMU.

It refuses arguments that break the documented contract. It always runs the prebuilt firmware for
the Corstone-300, since QEMU has no Corstone-320 and nobody publishes an `arm_executor_runner`. For
that runner, it moves the files and prints the signs of success itself.

STAND_IN_PRINT   text to print, in a run that otherwise succeeds
STAND_IN_FAULT   one of the faults that this file names
STAND_IN_OUTPUT  a file with the one output to give. QEMU is not started then
"""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

FAMILIES = {
    "FVP_Corstone_SSE-300_Ethos-U55": ("u55", "mps3_board.", ""),
    "FVP_Corstone_SSE-300_Ethos-U65": ("u65", "mps3_board.", ""),
    "FVP_Corstone_SSE-320": ("u85", "mps4_board.", "mps4_board.subsystem."),
}
FAULT = os.environ.get("STAND_IN_FAULT")
# QEMU's NPU counts nothing.
CYCLES = 18301


def require(condition, message):
    if not condition:
        sys.exit(f"stand-in: {message}")


def on_qemu(npu, memory):
    """The firmware's log, and what lies at its outputs' address. `memory` goes by address."""
    from pytest_delegation.execute.child import Child
    from pytest_delegation.execute.firmware.qemu import Qemu

    with closing(Child(60)) as child, Qemu(npu, child).booted(b"") as board:
        for address, content in memory.items():
            board.write(address, content)
        log, outputs = board.run_once(), bytearray(board.read(0x93000000, 2**20))
    if FAULT == "corrupt":
        # The highest byte of the second float.
        outputs[7] ^= 0x40
    return log.replace("NPU TOTAL: 0", f"NPU TOTAL: {CYCLES}"), outputs


def prebuilt(npu, subsystem, given, arguments):
    corstone = "320" if "u85" in npu else "300"
    require(f"sse-{corstone}-26.03.0-executorch" in dict(arguments)["-a"], "firmware")
    require(not given, f"parameters {given}")
    data = (value.rpartition("@") for flag, value in arguments if flag == "--data")
    log, outputs = on_qemu(npu, {int(at, 16): Path(file).read_bytes() for file, _, at in data})
    dump = re.fullmatch(rf"{subsystem}cpu0=(.+)@Memory:0x93000000,(\d+)", dict(arguments)["--dump"])
    Path(dump[1]).write_bytes(outputs[: int(dump[2])])
    print(log)


def executor_runner(npu, subsystem, given):
    folder = Path(given.pop(f"{subsystem}cpu0.semihosting-cwd"))
    command = given.pop(f"{subsystem}cpu0.semihosting-cmd_line")
    fixed = {
        f"{subsystem}ethosu.extra_args": "--fast",
        f"{subsystem}cpu0.semihosting-enable": "1",
        f"{subsystem}cpu0.semihosting-stack_base": "0",
        f"{subsystem}cpu0.semihosting-heap_limit": "0",
    }
    require(given == fixed, f"parameters {set(given.items()) ^ set(fixed.items())}")
    words = command.split(" ")
    require(len(command) <= 254 and len(words) >= 7, f"command line {command}")
    require(words[1::2] == ["-m", "-o", *["-i"] * (len(words) // 2 - 2)], f"command {command}")
    inputs = b"".join((folder / name).read_bytes() for name in words[6::2])
    for position, data in enumerate(outputs_of(npu, (folder / words[2]).read_bytes(), inputs)):
        if FAULT != "no-output":
            file = folder / f"{words[4]}-{position}.bin"
            file.write_bytes(data[4:] if FAULT == "short-output" else data)
    for fault, sign in (("no-run", "Model run: 1"), ("no-end", "Program complete, exiting.")):
        if fault != FAULT:
            print(f"I [executorch:arm_executor_runner.cpp:1 main()] {sign}", file=sys.stderr)


def outputs_of(npu, pte, inputs):
    if "STAND_IN_OUTPUT" in os.environ:
        yield Path(os.environ["STAND_IN_OUTPUT"]).read_bytes()
        return
    from pytest_delegation.execute.firmware.base import output_sizes
    from pytest_delegation.execute.program import Program

    log, memory = on_qemu(npu, {0x90000000: pte, 0x92000000: inputs})
    require("output tensor/s worth" in log, log)
    for size in output_sizes(Program("", pte)):
        yield memory[:size]
        del memory[:size]


def hang():
    """Ignore SIGTERM, and leave a helper process, as a wrapper script might."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
    Path(os.environ["STAND_IN_PIDS"]).write_text(f"{os.getpid()} {helper.pid}")
    time.sleep(120)


def main():
    family, board, subsystem = FAMILIES[Path(sys.argv[0]).name]
    pairs = list(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
    arguments = [pair for pair in pairs if pair[0] != "-C"]
    others = dict(arguments)
    require(others.keys() <= {"-a", "--timelimit", "--data", "--dump"}, f"flags {others}")
    require(Path(others["-a"]).is_file() and int(others["--timelimit"]) > 0, f"flags {others}")
    given = dict(value.split("=", 1) for flag, value in pairs if flag == "-C")
    npu = f"ethos-{family}-{given.pop(f'{subsystem}ethosu.num_macs')}"
    fixed = {
        f"{board}visualisation.disable-visualisation": "1",
        f"{board}telnetterminal0.start_telnet": "0",
        f"{board}uart0.out_file": "-",
        f"{board}uart0.shutdown_on_eot": "1",
    }
    if family == "u85":
        fixed |= {"vis_hdlcd.disable_visualisation": "1", f"{board}uart0.unbuffered_output": "1"}
    require({name: given.pop(name, None) for name in fixed} == fixed, "the board's parameters")
    if FAULT == "hang":
        hang()
    sys.stdout.buffer.write(b"telnetterminal0: Listening on port 5000\r\nEthos-U rev 1 \xff\r\n")
    print(os.environ.get("STAND_IN_PRINT", ""), end="\r\n", file=sys.stderr)
    if "--dump" in others:
        prebuilt(npu, subsystem, given, arguments)
    else:
        print("E: Failed to initialize timing-adapter #0", end="\r\n")
        executor_runner(npu, subsystem, given)
    print("Info: /OSCI/SystemC: Simulation stopped by user.")
    sys.exit(3 if FAULT == "status" else 0)


if __name__ == "__main__":
    main()
