"""A strict stand-in for a Corstone FVP with Arm's semihosting runner. It is not a simulator.

It shares no code with the plugin. It refuses arguments that break the documented contract, reads
the .pte with flatc, and executes its instructions on raw memory, as the runner does. It cannot
execute a Vela command stream, so it runs the TOSA graph of the same .pte in its place.

STAND_IN_LIBRARY  a folder of artifact folders, each with a model.pte and its TOSA graphs
STAND_IN_PRINT    text to print, in the middle of a run that otherwise succeeds
STAND_IN_FAULT    one of the faults in `main`
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import tosa_reference_model
from tosa.TosaGraph import TosaGraph

FAMILIES = {
    "FVP_Corstone_SSE-300_Ethos-U55": ("u55", "mps3_board.", ""),
    "FVP_Corstone_SSE-300_Ethos-U65": ("u65", "mps3_board.", ""),
    "FVP_Corstone_SSE-320": ("u85", "mps4_board.", "mps4_board.subsystem."),
}
DTYPES = {"FLOAT": "<f4", "CHAR": "i1", "SHORT": "<i2"}
FAULT = os.environ.get("STAND_IN_FAULT")


def require(condition, message):
    if not condition:
        sys.exit(f"stand-in: {message}")


def parse_arguments(family, board, subsystem):
    flags, values = sys.argv[1::2], sys.argv[2::2]
    pairs = list(zip(flags, values, strict=True))
    others = dict(pair for pair in pairs if pair[0] != "-C")
    require(set(others) == {"-a", "--timelimit"}, f"flags {others}")
    require(Path(others["-a"]).is_file() and int(others["--timelimit"]) > 0, f"flags {others}")
    given = dict(value.split("=", 1) for flag, value in pairs if flag == "-C")
    macs = given.pop(f"{subsystem}ethosu.num_macs")
    folder = Path(given.pop(f"{subsystem}cpu0.semihosting-cwd"))
    command = given.pop(f"{subsystem}cpu0.semihosting-cmd_line")
    fixed = {
        f"{subsystem}ethosu.extra_args": "--fast",
        f"{subsystem}cpu0.semihosting-enable": "1",
        f"{subsystem}cpu0.semihosting-stack_base": "0",
        f"{subsystem}cpu0.semihosting-heap_limit": "0",
        f"{board}visualisation.disable-visualisation": "1",
        f"{board}telnetterminal0.start_telnet": "0",
        f"{board}uart0.out_file": "-",
        f"{board}uart0.shutdown_on_eot": "1",
    }
    if family == "u85":
        fixed |= {"vis_hdlcd.disable_visualisation": "1", f"{board}uart0.unbuffered_output": "1"}
    require(given == fixed, f"parameters {set(given.items()) ^ set(fixed.items())}")
    words = command.split(" ")
    require(len(command) <= 254 and len(words) >= 7, f"command line {command}")
    require(words[1::2] == ["-m", "-o", *["-i"] * (len(words) // 2 - 2)], f"command {command}")
    return macs, folder / words[2], folder / words[4], [folder / name for name in words[6::2]]


def read_plan(pte):
    package = Path(find_spec("executorch").submodule_search_locations[0])
    with tempfile.TemporaryDirectory() as folder:
        schema = package / "exir/_serialize/program.fbs"
        options = ["--json", "--strict-json", "--defaults-json", "--no-warnings", "-o", folder]
        subprocess.run([package / "data/bin/flatc", *options, schema, "--", pte], check=True)
        return json.loads(next(Path(folder).iterdir()).read_text())["execution_plan"][0]


def run_delegate(pte, index, arrays):
    programs = Path(os.environ["STAND_IN_LIBRARY"]).glob("*/model.pte")
    known = next(file.parent for file in programs if file.read_bytes() == pte.read_bytes())
    tosa = (known / f"delegate_{index}.tosa").read_bytes()
    block = TosaGraph.GetRootAs(tosa).Regions(0).Blocks(0)
    shapes = {t.Name(): t.ShapeAsNumpy() for t in map(block.Tensors, range(block.TensorsLength()))}
    shaped = [array.reshape(shapes[block.Inputs(n)]) for n, array in enumerate(arrays)]
    return [output.ravel() for output in tosa_reference_model.run(tosa, shaped)[0]]


def execute(plan, pte, memory):
    values = [value["val"] for value in plan["values"]]
    for instruction in plan["chains"][0]["instructions"]:
        call = instruction["instr_args"]
        if instruction["instr_args_type"] == "DelegateCall":
            inputs = [memory[index] for index in call["args"] if index in memory]
            outputs = run_delegate(pte, call["delegate_index"], inputs)
            memory.update(zip(call["args"][len(inputs) :], outputs, strict=True))
            continue
        source, *numbers, out = [*call["args"][:5], call["args"][-1]]
        scale, zero, low, high = (next(iter(values[index].values())) for index in numbers)
        kernel = plan["operators"][call["op_index"]]["name"]
        if kernel == "quantized_decomposed::quantize_per_tensor":
            result = np.clip(np.rint(memory[source] / np.float32(scale)) + zero, low, high)
        else:
            require(kernel == "quantized_decomposed::dequantize_per_tensor", f"kernel {kernel}")
            result = (memory[source].astype("f4") - zero) * scale
        memory[out] = result.astype(DTYPES[values[out]["scalar_type"]])


def hang():
    """Ignore SIGTERM, and leave a helper process, as a wrapper script might."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
    Path(os.environ["STAND_IN_PIDS"]).write_text(f"{os.getpid()} {helper.pid}")
    time.sleep(120)


def main():
    family, board, subsystem = FAMILIES[Path(sys.argv[0]).name]
    macs, pte, out, input_files = parse_arguments(family, board, subsystem)
    if FAULT == "hang":
        hang()
    plan = read_plan(pte)
    specs = b" ".join(bytes(spec["value"]) for spec in plan["delegates"][0]["compile_specs"])
    require(f"--accelerator-config=ethos-{family}-{macs} ".encode() in specs, "NPU or MAC count")
    require(len(input_files) == len(plan["inputs"]), "input count")
    memory = {}
    for index, file in zip(plan["inputs"], input_files, strict=True):
        tensor, data = plan["values"][index]["val"], file.read_bytes()
        if "sizes" in tensor:
            memory[index] = np.frombuffer(data, DTYPES[tensor["scalar_type"]])
            require(memory[index].size == np.prod(tensor["sizes"]), "input size")
    execute(plan, pte, memory)

    sys.stdout.buffer.write(b"telnetterminal0: Listening on port 5000\r\nEthos-U rev 1 \xff\r\n")
    print("E: Failed to initialize timing-adapter #0", end="\r\n")
    print(os.environ.get("STAND_IN_PRINT", ""), end="\r\n", file=sys.stderr)
    for position, index in enumerate(plan["outputs"]):
        output = memory[index].copy()
        if FAULT == "corrupt":
            output[5] += 3
        if FAULT != "no-output":
            data = output[1:] if FAULT == "short-output" else output
            Path(f"{out}-{position}.bin").write_bytes(data.tobytes())
    for fault, sign in (("no-run", "Model run: 1"), ("no-end", "Program complete, exiting.")):
        if fault != FAULT:
            print(f"I [executorch:arm_executor_runner.cpp:1 main()] {sign}", file=sys.stderr)
    print("Info: /OSCI/SystemC: Simulation stopped by user.")
    sys.exit(3 if FAULT == "status" else 0)


if __name__ == "__main__":
    main()
