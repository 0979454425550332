"""How much the checks of numbers and accuracy add to a cold run.

It times their calls within one run of the four MLPerf Tiny models in nine layouts, because the
difference between two whole runs is no larger than their noise.
"""

import argparse
import pkgutil
import time
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import torch

import one_case  # noqa: F401 (puts the examples on the path)  # isort: split
from pytest_delegation import check
from pytest_delegation.checks.measure import CHECKS
from pytest_delegation.checks.numerics.outputs import check_numerics
from pytest_delegation.checks.numerics.program_run import check_program_run
from workload import LAYOUTS, MODELS, TARGET, build

TIMED = {
    "build.quantize.RunnableGraph": "copies of the programs",
    "build.quantize.BeforeConverting.originals": "accuracy",
    "build.quantize.BeforeConverting": "accuracy",
    "run.check_accuracy": "accuracy",
    "build.producers.expectations": "expected outputs",
}
COMPARING = (check_program_run, check_numerics)
# These calls lie inside those above.
RUN_OF_THE_FILE = (
    "backends.ethos_u.lowering.check_commands",
    "checks.numerics.program_run.spanning_the_range",
)


def timed(function, part, seconds):
    def call(*args, **kwargs):
        start = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            seconds[part] += time.perf_counter() - start

    return call


def main(calibration_samples):
    seconds, of_the_file = Counter(), Counter()
    with ExitStack() as patches:
        for name, part in TIMED.items():
            target = f"pytest_delegation.{name}"
            patches.enter_context(patch(target, timed(pkgutil.resolve_name(target), part, seconds)))
        checks = [
            timed(each, "running and comparing", seconds) if each in COMPARING else each
            for each in CHECKS
        ]
        patches.enter_context(patch("pytest_delegation.checks.measure.CHECKS", checks))
        for name in RUN_OF_THE_FILE:
            target = f"pytest_delegation.{name}"
            patches.enter_context(
                patch(target, timed(pkgutil.resolve_name(target), name, of_the_file))
            )
        start = time.perf_counter()
        for model, example in map(build, MODELS):
            data = torch.randn(calibration_samples, *example.shape) if calibration_samples else None
            results = check(model, example, target=TARGET, layouts=LAYOUTS, calibration=data)
            assert {result.status for result in results} == {"delegated"}
        rest = time.perf_counter() - start - seconds.total()
    for part, spent in [*seconds.items(), ("all of them", seconds.total())]:
        print(f"{part:<40}{100 * spent / rest:5.1f} % of the rest of the run")
    share = of_the_file.total() / (rest + seconds.total() - of_the_file.total())
    print(f"Of that, running the .pte itself adds {100 * share:.1f} % to a run without it.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calibration", type=int, default=0, metavar="SAMPLES")
    main(parser.parse_args().calibration)
