"""Time the plugin against the plain loop, as whole processes, one after another.

The baseline is one process that runs `example_models/plain_recipe.py` on 36 cases for
ethos-u55-128. The plugin does the same cases, and also checks numbers and accuracy. Times include
all imports. Memory is that of the process and its children, read ten times a second.

`ratios --rounds 1` takes about 12 minutes. Without `--rounds`, it gives the median and the range of
three rounds. `depth` times a DS-CNN of 91 convolutions against one of 9.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from processes import Measured, pytest, python
from scale import scaled

# Each is a name, a WAY of marked_tests.py, a cache, and options for pytest. A round takes them in
# this order, so a cache is empty only for the first run that names it. One without a name fills it.
RUNS = [
    ("Empty cache, one process", "recipe", "recipe"),
    ("Nothing changed", "recipe", "recipe"),
    ("Empty cache, -n 2", "recipe", "two workers", "-n2"),
    (None, "quantizer", "recipe"),
    ("Nothing changed, with a quantizer", "quantizer", "recipe"),
    ("The same, if it reads the environment", "opaque quantizer", "recipe"),
    ("Empty cache, with lower", "lower", "lower"),
    ("Nothing changed, with lower", "lower", "lower"),
    ("Empty cache, if lower reads the environment", "opaque lower", "opaque lower"),
    ("Nothing changed, if lower reads the environment", "opaque lower", "opaque lower"),
    (None, "program", "program"),
    ("Nothing changed, with program", "program", "program"),
]


def plain(workload: str, folder: Path) -> Measured:
    (programs := folder / workload).mkdir(parents=True)
    return python("plain_loop.py", WORKLOAD=workload, PROGRAMS=str(programs))


def plugin(workload: str, folder: Path, way: str, cache: str, *options: str) -> Measured:
    variables = {"WORKLOAD": workload, "WAY": way, "PROGRAMS": str(folder / workload)}
    return pytest("marked_tests.py", folder / "caches" / cache, *options, **variables)


def one_round(folder: Path) -> dict[str, float]:
    baseline = plain("all", folder)
    print(f"The plain loop took {baseline.seconds:.0f} s", flush=True)
    runs = {name: plugin("all", folder, *how) for name, *how in scaled(RUNS, RUNS[:2])}
    found = {
        f"{name} (times faster)": baseline.seconds / run.seconds
        for name, run in runs.items()
        if name
    }
    for workload in scaled(["one"], []):
        alone = plugin(workload, folder, "recipe", "one").seconds / plain(workload, folder).seconds
        found["One model, one layout (times the time)"] = alone
    memory = runs[RUNS[0][0]].peak_memory / baseline.peak_memory
    return found | {"Peak memory, children included (times the memory)": memory}


def ratios(folder: Path, count: int) -> None:
    rounds = [one_round(folder / f"round-{number}") for number in range(count)]
    for name in rounds[0]:
        found = [each[name] for each in rounds]
        print(f"{name:<64}{statistics.median(found):6.2f}  ({min(found):.2f} to {max(found):.2f})")


def depth(folder: Path) -> None:
    for state in scaled(["empty cache", "nothing changed"], ["empty cache"]):
        # In a smoke test both are the model of `ratios`, so its cache makes them quick.
        shallow, deep = (
            plugin(name, folder / "round-0", "recipe", scaled(name, "recipe"))
            for name in ("shallow", "deep")
        )
        print(f"Ten times as deep, {state}: {deep.seconds / shallow.seconds:.2f} times the time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["ratios", "depth"], help="default: both")
    parser.add_argument("--rounds", type=int, default=scaled(3, 1), help="for the ratios")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.part != "depth":
            ratios(Path(folder), options.rounds)
        if options.part != "ratios":
            depth(Path(folder))
