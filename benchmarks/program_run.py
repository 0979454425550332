"""The run of the `.pte`: its speed, the flipped bits that it sees, and whether it takes every op.

The speed needs: pip install torchvision
"""

import argparse
import random
import statistics
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from one_case import check_once, open_session  # isort: split

from mlperf_tiny import DSCNN, initialised
from pytest_delegation.backends.ethos_u import lowering
from pytest_delegation.backends.ethos_u.payload import read_program
from pytest_delegation.backends.ethos_u.tosa import TosaGraph, outputs_of
from pytest_delegation.execute import pte
from pytest_delegation.execute.npu import interpreter
from pytest_delegation.execute.npu.stream import read_stream
from scale import scaled
from swept_ops import Swept, swept_ops

OUTCOMES = {False: "mismatch", None: "not run", True: "same outputs"}


def checked(session, model, shape, target="ethos-u55-128"):
    """The function that runs the model's `.pte`, and what the check has called it with."""
    calls, check_commands = [], lowering.check_commands

    def noted(*arguments):
        calls.append(arguments)
        return check_commands(*arguments)

    with patch.object(lowering, "check_commands", noted):
        result = check_once(session, initialised(model, shape), torch.randn(shape), target)
    assert result.program_run.matches
    *lowered, program, samples = calls[0]
    return partial(check_commands, *lowered), lowered[0]["forward"][0].tosa, program, samples


def npu_program_in(program):
    (payload,) = pte.open_file(program.pte).program.backend_delegate_data
    return read_program(payload.data, {})[0]


def cpu_seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def one_convolution():
    return nn.Sequential(nn.Conv2d(3, 8, 3)), (1, 3, 12, 12)


def mobilenet_v2():
    from torchvision import models

    return models.mobilenet_v2(), (1, 3, 224, 224)


def speed(session):
    print("MobileNetV2 at 224 px. CPU time against the reference model's, the median of 5 rounds:")
    for target in ("ethos-u55-128", "ethos-u65-512", "ethos-u85-256")[: scaled(None, 1)]:
        _, graph, program, _ = checked(session, *scaled(mobilenet_v2, one_convolution)(), target)
        commands, described = npu_program_in(program), TosaGraph(graph)
        x = np.random.default_rng(0).integers(
            -128, 128, described.shape_of(*described.inputs), "i1"
        )
        rounds = []
        for _ in range(5):
            interpreter._loaded.cache_clear()
            reference = cpu_seconds(outputs_of, graph, [x])
            runs = [cpu_seconds(interpreter.run, commands, [x.tobytes()]) for _ in range(2)]
            rounds.append([each / reference for each in runs])
        first, later = map(statistics.median, zip(*rounds, strict=True))
        print(f"{target:<16}first run {first:.2f}   later runs {later:.2f}", flush=True)


def parts_of(program):
    """By their kind, the positions of the file's bytes that the NPU uses."""
    npu_program = npu_program_in(program)
    start = program.pte.index(npu_program.commands)
    parts = {"commands": set(range(start, start + len(npu_program.commands)))}
    start, copies = program.pte.index(npu_program.weights), []
    for op in read_stream(npu_program.commands).operations:
        if op.name == "DMA_START" and op["DMA0_SRC_REGION"] == 0:
            copies.append((op.address("DMA0_DST"), op.address("DMA0_LEN"), op.address("DMA0_SRC")))
        for kind, name in [("weights", "WEIGHT"), ("scales and biases", "SCALE")]:
            if op.name in ("CONV", "DEPTHWISE"):
                address = op.address(f"{name}_BASE")
                if op[f"{name}_REGION"]:
                    # They have been copied to scratch memory first.
                    to, _, source = [c for c in copies if c[0] <= address < c[0] + c[1]][-1]
                    address += source - to
                length = op.number(f"{name}_LENGTH", "length")
                parts.setdefault(kind, set()).update(
                    range(start + address, start + address + length)
                )
    return parts


def flips(session, trials):
    models = {
        "one convolution": one_convolution(),
        "DS-CNN": (DSCNN(), DSCNN.input_shape),
    }
    for name, (model, shape) in list(models.items())[: scaled(None, 1)]:
        check_commands, _, program, samples = checked(session, model, shape)
        for kind, positions in parts_of(program).items():
            draw, counts = random.Random(0), Counter()
            for position in draw.choices(sorted(positions), k=trials):
                data = bytearray(program.pte)
                data[position] ^= 1 << draw.randrange(8)
                matches = check_commands(replace(program, pte=bytes(data)), samples).run.matches
                counts[OUTCOMES[matches]] += 1
            print(f"{name:<18}{kind:<20}{dict(counts.most_common())}", flush=True)


def ops(session):
    """Many of these stay on the CPU, so this tries the kernels as well as the commands."""
    for target in ("ethos-u55-128", "ethos-u85-256"):
        counts = Counter()
        for text, shape in swept_ops()[: scaled(None, 1)]:
            torch.manual_seed(0)
            result = check_once(session, Swept(text, shape), torch.randn(shape), target)
            run, fault = result.program_run, result.compiler_fault
            counts[OUTCOMES[run.matches] if run else "failed before it"] += 1
            if run and not run.matches:
                print(text, run.problem, fault and fault.known_as, flush=True)
        print(target, dict(counts.most_common()), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "flips", "ops"])
    parser.add_argument("--trials", type=int, default=200)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with open_session() as session:
        parts = {"speed": speed, "flips": partial(flips, trials=arguments.trials), "ops": ops}
        parts[arguments.what](session)
