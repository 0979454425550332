"""Hold the default check against Arm's firmware on QEMU.

python benchmarks/firmware.py {ops,kernels,random,speed} [--only TEXT] [--models N]

It prints each case in which the two disagree or the firmware gives no verdict, and the counts.

`ops` has 239 ops on a U55 in two layouts, `kernels` 26 expressions for the Cortex-M55 in seven
shapes, and `random` 400 models on five targets. Each case runs on three inputs. The firmware lacks
CMSIS-NN's current convolutions, pools, sums and padding, so it gives no evidence for their rules.
"""

import argparse
import random
import re
import statistics
import time
from collections import Counter
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

from one_case import check_once, open_session

# isort: split
from pytest_delegation.build.arguments import prepared
from pytest_delegation.build.case import cases_of
from pytest_delegation.build.files import NO_FILES
from pytest_delegation.build.producers import RecipeBuild
from pytest_delegation.checks.firmware import check_firmware
from pytest_delegation.checks.measure import CHECKS, measure
from pytest_delegation.checks.numerics.program_run import first_difference
from pytest_delegation.core.options import Options
from pytest_delegation.upstream.global_state import global_state_restored
from pytest_delegation.upstream.shortcuts import shortcuts, with_room_on_the_stack
from random_programs import random_program
from shipped import ModelInputs, ModelUnderTest
from swept_ops import Swept, swept_ops

LAYOUTS = ("contiguous", "channels_last")
TARGETS = ["ethos-u55-32", "ethos-u55-128", "ethos-u65-512", "ethos-u85-256", "cortex-m55"]
SHAPES = [(7,), (3, 5), (2, 3, 17), (1, 4, 6, 6), (2, 3, 4, 5), (1, 2, 3, 4, 5), (2, 2, 3, 4, 5)]
# What reaches each of the Cortex-M kernels that the firmware has in today's form.
KERNELS = [
    *("x + y", "x + 3 * y", "x - y", "(x + y).relu()", "x * y", "x * 0.3", "x + 0.3"),
    *("x + y[:1]", "x + y[..., :1]", "x * y[..., :1, :1]", "x + y[:1, :, :1, :1]"),
    *("x * y[:1, :, :1, :1]", "x.maximum(y)", "x.minimum(y)", "x.maximum(y[..., :1])"),
    *("x.minimum(y[:1])", "x.softmax(-1)", "x.softmax(1)", "(x * y).softmax(-1)", "linear(x)"),
    *("linear(x).relu()", "linear(x + y)", "(x + y).mT", "(x + y).movedim(1, -1)"),
    *("F.avg_pool2d(x, 2)", "F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)"),
]


class Written(nn.Module):
    def __init__(self, text, shape):
        super().__init__()
        self.linear = nn.Linear(shape[-1], 9)
        self.function = eval(f"lambda x, y, linear: {text}", {"F": F})
        self.eval()

    def forward(self, x, y):
        return self.function(x, y, self.linear)


def layouts_for(shape):
    return LAYOUTS if len(shape) == 4 else LAYOUTS[:1]


def op_cases(_):
    for text, shape in swept_ops():
        for layout in layouts_for(shape):
            yield text, lambda t=text, s=shape: (Swept(t, s), [s]), "ethos-u55-128", layout


def kernel_cases(_):
    for text in KERNELS:
        for shape in SHAPES:
            for layout in layouts_for(shape):
                make = lambda t=text, s=shape: (Written(t, s), [s, s])  # noqa: E731
                yield f"{text} {shape}", make, "cortex-m55", layout


def random_cases(models):
    for seed in range(models):
        draw = random.Random(-seed)
        target = draw.choice(TARGETS)
        make = lambda s=seed, t=target: random_program(s, for_u85="u85" in t)  # noqa: E731
        yield f"seed {seed}", make, target, draw.choice(LAYOUTS)


def is_like_its_graph(build):
    """The host scrambles a view just as the firmware does, so those two agree on that fault."""
    if not build.has_finished("results"):
        return False
    (graphs, _), *_ = build.results
    files = build.host.run("forward", build.expected.calls[0].inputs)
    return not first_difference(graphs, files, lambda: [0] * len(files))


@with_room_on_the_stack
def outcome_of(session, make, target, layout):
    """A name for the counts, and what there is to say of the case."""
    torch.manual_seed(0)
    model, shapes = make()
    example, *others = (tuple(k * torch.randn(shape) for shape in shapes) for k in (1, 1, 3))
    (case,) = cases_of(Options(target=(target,), layouts=(layout,), numerics="qemu"))
    with (
        prepared([case], session, model, example, evaluation=others) as ready,
        global_state_restored(),
        shortcuts(case.target.name),
    ):
        build = RecipeBuild(ready, case, session, NO_FILES)
        on_host = measure(build, [check for check in CHECKS if check is not check_firmware])
        if not build.has_finished("program") or not on_host.uses_the_device:
            return "not lowered", None
        found = check_firmware(build, replace(on_host, error=None))
        is_right = found.firmware and found.firmware.matches and is_like_its_graph(build)
    faults = ", ".join(f"{fault.op}: {fault.problem[:70]}" for fault in on_host.device_faults)
    if found.error and faults:
        return "the default check fails it, and the firmware gives no verdict", None
    if found.error:
        return "no verdict", re.sub(r".*no verdict: |\n.*", "", found.error.message)[:200]
    if found.firmware is None:
        return "wrong on the host already", None
    if found.firmware.matches and not faults:
        return "both pass", None
    if is_right:
        return "FALSE ALARM", faults
    place = found.firmware.first_wrong
    words = f"{place and place.op}: {found.firmware.problem!r:.240}"
    return ("both fail", None) if faults or on_host.error else ("MISSED", words)


def sweep(cases):
    counts = Counter()
    with open_session() as session:
        for name, make, target, layout in cases:
            outcome, words = outcome_of(session, make, target, layout)
            counts[outcome] += 1
            if words:
                print(f"{outcome:<12}{target} {layout} {name}  {words}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))


def speed(rounds):
    """DS-CNN's whole check, with and without the firmware."""
    seconds = {"host": [], "qemu": []}
    with open_session() as session:
        for _ in range(rounds + 1):
            for numerics, times in seconds.items():
                began = time.perf_counter()
                result = check_once(session, ModelUnderTest, ModelInputs, numerics=numerics)
                times.append(time.perf_counter() - began)
                assert result.passed
    host, qemu = (statistics.median(times[1:]) for times in seconds.values())
    print(f"host {host:.2f} s, qemu {qemu:.2f} s: {qemu / host:.2f} times, {qemu - host:+.2f} s")


if __name__ == "__main__":
    sweeps = {"ops": op_cases, "kernels": kernel_cases, "random": random_cases}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=[*sweeps, "speed"])
    parser.add_argument("--only", action="append", help="the cases whose names hold this")
    parser.add_argument("--models", type=int, default=400, help="how many are drawn")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.what == "speed":
        speed(arguments.rounds)
    else:
        cases = sweeps[arguments.what](arguments.models)
        sweep(case for case in cases if any(text in case[0] for text in arguments.only or [""]))
