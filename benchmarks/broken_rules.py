"""Break the hardware's rules in streams that Vela has compiled, and count how many breaks are seen.

It works on the graphs of `random_graphs.py`. Each break leaves what the stream means as it is.

The manual's figure is for `--models 200`, which gives 725 delegates. The two places where BLOCKDEP
is not judged were chosen so that none of those raises a false alarm. Only the tests have an
overflow and an indexed copy.
"""

import argparse
import math
import random
import tempfile
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

from commands import PRODUCTS, flags_for
from pytest_delegation.backends.ethos_u import vela
from pytest_delegation.core.errors import ToolError
from pytest_delegation.execute.child import Child
from pytest_delegation.execute.npu import interpreter, weights
from pytest_delegation.execute.npu.feature_maps import (
    dtype_of,
    is_bricks,
    output_axes,
    output_shape,
)
from pytest_delegation.execute.npu.limits import block_of
from pytest_delegation.execute.npu.stream import KERNELS, read_stream

BREAKS_OF_A_KIND = 2


def changed(op, **registers):
    return replace(op, registers=op.registers | registers)


def in_memory(op, name):
    is_stored = not op.npu.is_u85 or op.number(f"{name}_PRECISION", "activation_storage") == 0
    return op.name in KERNELS and is_stored


def breaks_of(op, before):
    """Each kind of break that this operation allows, and what takes the operation's place."""
    if op.name in ("KERNEL_WAIT", "DMA_WAIT"):
        yield f"no {op.name}", replace(op, name="IRQ")
    if op.name == "DMA_START" and op.npu.is_u85:
        sides = [op[f"DMA0_{side}_REGION"] >> 9 for side in ("SRC", "DST")]
        if sorted(sides) == [0, 4]:
            yield "DMA0_SIZE0", changed(op, DMA0_SIZE0=0)
    if op.name not in KERNELS:
        return
    if in_memory(op, "OFM") and (is_bricks(op, "OFM") or dtype_of(op, "OFM").itemsize > 1):
        yield "alignment", changed(op, OFM_BASE0=op["OFM_BASE0"] + (1 << 16))
    yield "block size", changed(op, OFM_BLK_HEIGHT_M1=2047)
    if op.name in ("CONV", "DEPTHWISE", "POOL") and output_shape(op)[0] > 1:
        yield (
            "block size",
            changed(op, OFM_BLK_HEIGHT_M1=31, OFM_BLK_WIDTH_M1=63 + 64 * op.npu.is_u85),
        )
    if op.npu.is_u85 and op.name == "POOL" and op.choice("POOL", "mode") == "REDUCE_SUM":
        yield "ACC_FORMAT", changed(op, ACC_FORMAT=op["ACC_FORMAT"] | 1)
    most = 7 if op.npu.is_u85 else 3
    if before and is_fed_by(op, before) and op["BLOCKDEP"] < min(most, *map(blocks, (op, before))):
        yield "BLOCKDEP", changed(op, BLOCKDEP=most)
    # A second block of the same rows and columns is sure to read the first bytes again.
    is_deep = op.name == "CONV" and output_shape(op)[2] > block_of(op)[2]
    if is_deep and in_memory(op, "IFM") and in_memory(op, "OFM") and op["IFM_REGION"]:
        yield "own input", changed(op, OFM_REGION=op["IFM_REGION"], OFM_BASE0=op["IFM_BASE0"])


def blocks(op):
    return math.prod(
        -(-size // step) for size, step in zip(output_shape(op), block_of(op), strict=True)
    )


def is_fed_by(op, before):
    """After a reshape or a transpose, Vela does not work out the overlap, and just waits."""
    if not (in_memory(before, "OFM") and in_memory(op, "IFM")) or output_axes(before) != (0, 1, 2):
        return False
    parts = ("REGION", "BASE0", "STRIDE_Y", "STRIDE_X", "HEIGHT0_M1", "WIDTH0_M1")
    return all(before[f"OFM_{part}"] == op[f"IFM_{part}"] for part in parts)


def outcome_of(program, stream):
    interpreter._loaded.cache_clear()
    with (
        patch.object(interpreter, "read_stream", lambda commands: stream),
        # No rule depends on the weights, and Vela's decoder ends the process if they are damaged.
        patch.object(weights, "_decoded", lambda geometry, _: np.zeros(geometry.shape, np.int16)),
    ):
        return interpreter.run(program, [bytes(slot.size) for slot in program.inputs])


def try_breaks(name, program, tried, seen):
    stream, kinds = read_stream(program.commands), {}
    if outcome_of(program, stream).fault:
        return
    operations = stream.operations
    for position, op in enumerate(operations):
        for kind, broken in breaks_of(op, operations[position - 1] if position else None):
            kinds.setdefault(kind, []).append((position, broken))
    for kind, breaks in kinds.items():
        for at, broken in random.Random(name).sample(breaks, min(len(breaks), BREAKS_OF_A_KIND)):
            others = [*operations[:at], broken, *operations[at + 1 :]]
            outcome = outcome_of(program, replace(stream, operations=others))
            # A run that ends early has met another fault, such as an address out of bounds.
            if outcome.outputs:
                tried[kind] += 1
                seen[kind] += outcome.fault_at is not None
                if outcome.fault_at is None:
                    print("missed:", name, kind, f"{broken.offset:#x}", flush=True)


def main(graphs):
    tried, seen = Counter(), Counter()
    with closing(Child(timeout=300)) as child:
        for product, (family, _, _) in PRODUCTS.items():
            for file in sorted(graphs.glob(f"{family}-*.tosa")):
                with tempfile.TemporaryDirectory() as folder:
                    flags = [*flags_for(product, file.stem), f"--output-dir={folder}", str(file)]
                    try:
                        child.call("Vela", vela.run_vela, flags)
                    except ToolError:
                        continue
                    compiled = Path(folder, f"{file.stem}_vela.npz")
                    program = interpreter.NpuProgram.from_vela(compiled)
                try_breaks(f"{product} {file.stem}", program, tried, seen)
    for kind in sorted(tried):
        print(f"{kind:<16}{seen[kind]:>6} of {tried[kind]:>5}{seen[kind] / tried[kind]:>8.1%}")
    print(f"{'all':<16}{seen.total():>6} of {tried.total():>5}{seen.total() / tried.total():>8.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that random_graphs.py has filled")
    main(parser.parse_args().folder)
