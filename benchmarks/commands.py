"""Compile the graphs of `random_graphs.py`, and hold Vela's commands against the reference model.

It prints each program that is not exact, the counts, and the values of fields that never came up.
To sweep another Vela, install only that: an older reference model cannot read the graphs.

Each delegate is compiled for a random size of NPU, memory mode and `--optimise`, as COP1 or COP2,
and is run on three inputs. A third of the models have 16-bit activations. `random_graphs.py graphs`
takes an hour for 520 models of each family, and this script ten minutes.

Vendors' test vectors corrected three rules of the U55, which the tests hold: a 32-bit product
saturates, a max pool and a padded average pool read no scales per channel, and a 32-bit output
without a table gets no zero point. Nothing shows whether a 32-bit sum or a U85's product saturates.
"""

import argparse
import math
import random
import tempfile
from collections import Counter
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import numpy as np

from pytest_delegation.backends.ethos_u import known_faults, vela
from pytest_delegation.backends.ethos_u.first_wrong import first_wrong_operator
from pytest_delegation.backends.ethos_u.tosa import TosaGraph, outputs_of
from pytest_delegation.core.errors import ToolError
from pytest_delegation.execute.child import Child
from pytest_delegation.execute.npu.interpreter import NpuProgram, run
from pytest_delegation.execute.npu.registers import U55, U85
from pytest_delegation.execute.npu.stream import Operation

# By product: whose graphs it takes, its sizes, and a system config.
PRODUCTS = {
    "u55": ("u55", [32, 64, 128, 256], "Ethos_U55_High_End_Embedded"),
    "u65": ("u55", [256, 512], "Ethos_U65_High_End"),
    "u85": ("u85", [128, 256, 512, 1024, 2048], "Ethos_U85_SYS_DRAM_Mid"),
}
DTYPES = {"INT8": np.int8, "INT16": np.int16, "INT32": np.int32, "BOOL": np.bool_}


def flags_for(product, name):
    draw, (_, sizes, system) = random.Random(name + product), PRODUCTS[product]
    modes = ["Shared_Sram", "Sram_Only", *["Dedicated_Sram_384KB"] * (product != "u55")]
    return [
        f"--accelerator-config=ethos-{product}-{draw.choice(sizes)}",
        f"--memory-mode={draw.choice(modes)}",
        f"--optimise={draw.choice(['Size', 'Performance'])}",
        f"--cop-format={draw.choice(['COP1', 'COP1', 'COP2'])}",
        *("--config=Arm/vela.ini", f"--system-config={system}", "--output-format=raw"),
    ]


def samples_for(graph):
    """One over the whole range, a bell-shaped one and a narrow one."""
    for number, spread in enumerate([None, 1 / 4, 1 / 16]):
        generator, inputs = np.random.default_rng(number), []
        for name in graph.inputs:
            dtype, size = DTYPES[graph.type_of(name)], math.prod(graph.shape_of(name))
            most = np.iinfo(dtype).max if dtype in (np.int8, np.int16) else None
            if most is None:
                values = generator.integers(0, 2, size)
            elif spread is None:
                values = generator.integers(-most - 1, most + 1, size)
            else:
                values = generator.normal(0, most * spread, size).clip(-most, most)
            inputs.append(values.astype(dtype))
        yield inputs


def verdict(child, file, flags, folder):
    """The word "exact", the name of a known fault, or words in capitals for anything else."""
    flatbuffer = file.read_bytes()
    graph = TosaGraph(flatbuffer)
    command = [*flags, *vela.DATABASE_FLAGS, f"--output-dir={folder}", str(file)]
    try:
        child.call("Vela", vela.run_vela, command)
    except ToolError:
        return "refused by Vela"
    if printed := vela.PRINTED_ERROR.search(child.output):
        is_known = "'shram'" in printed[0] and known_faults.table_after_transpose(graph)
        return known_faults.TABLE_OUTSIDE_RAM if is_known else f"PRINTED {printed[0]}"
    program = NpuProgram.from_vela(folder / f"{file.stem}_vela.npz")
    if len(program.outputs) < len(graph.outputs):
        return known_faults.DROPPED_OUTPUT if known_faults.dropped_output(graph) else "NO OUTPUT"
    if len(program.inputs) < len(graph.inputs):
        return "an input is dropped"
    for inputs in samples_for(graph):
        try:
            expected = child.call("The reference model", outputs_of, flatbuffer, inputs)
        except ToolError:
            return "refused by the reference model"
        outcome = run(program, [each.tobytes() for each in inputs])
        if outcome.unknown:
            return f"NOT RUN {outcome.unknown}"
        is_exact = outcome.outputs == [each.tobytes() for each in expected]
        if is_exact and outcome.fault and not outcome.symptom:
            return f"BREAKS A RULE {outcome.fault}"
        if outcome.fault or not is_exact:
            database = vela.read_database(folder / f"{file.stem}_debug.xml")
            arguments = (program, b"", flatbuffer, vela.operators_of_commands(database), inputs)
            position = child.call("The NPU's commands", first_wrong_operator, *arguments)
            if position is None:
                return "WRONG, at no operator"
            op = graph.operators[position]
            suspect = known_faults.Suspect(graph, op, "u85" in flags[0], outcome.symptom)
            name = known_faults.known_fault_at(suspect)[1]
            return name or f"WRONG at {op.name} {position} {outcome.fault or ''}"
    return "exact"


def sweep(child, graphs, product):
    counts, models = Counter(), set()
    for file in sorted(graphs.glob(f"{PRODUCTS[product][0]}-*.tosa")):
        flags = flags_for(product, file.stem)
        with tempfile.TemporaryDirectory() as folder:
            found = verdict(child, file, flags, Path(folder))
        counts[found] += 1
        if not found.startswith("refused"):
            models.add(file.stem.rpartition("-")[0])
        if found != "exact":
            print(file.stem, *(flag.partition("=")[2] for flag in flags[:4]), found, flush=True)
    print(f"\n{product}: {len(models)} models, {counts.total()} delegates")
    for found, count in counts.most_common():
        print(f"{count:>6}  {found}")


def main(graphs, products):
    print("Vela", version("ethos-u-vela"))
    seen, choice = set(), Operation.choice

    def noted(op, register, field):
        seen.add((op.npu.is_u85, register, field, name := choice(op, register, field)))
        return name

    with closing(Child(timeout=300)) as child, patch.object(Operation, "choice", noted):
        for product in products:
            sweep(child, graphs, product)
    for is_u85, interface in enumerate([U55, U85]):
        print("\nNever run on a", "U85:" if is_u85 else "U55 or U65:")
        for register, fields in interface.fields.items():
            for field, (_, _, names, _) in fields.items():
                unseen = [
                    n for n in (names or {}).values() if (is_u85, register, field, n) not in seen
                ]
                if unseen:
                    print(f"    {register} {field}:", *unseen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that random_graphs.py has filled")
    parser.add_argument("--product", choices=PRODUCTS, action="append")
    arguments = parser.parse_args()
    main(arguments.folder, arguments.product or list(PRODUCTS))
