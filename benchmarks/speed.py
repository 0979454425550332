"""Time the plugin against the plain loop, as whole processes, one after another."""

import argparse
import statistics
import tempfile
from pathlib import Path

from processes import Measured, pytest, python


def plain(workload: str) -> Measured:
    return python("plain_loop.py", WORKLOAD=workload)


def plugin(workload: str, cache: Path, *options: str) -> Measured:
    return pytest("marked_tests.py", cache, *options, WORKLOAD=workload)


def show(name: str, ratio: float, meaning: str, goal: str = "") -> None:
    print(f"{name:<38}{ratio:5.2f} {meaning:<28}{goal}", flush=True)


def goals(caches: Path) -> None:
    # This pair is short, so it is repeated. The first round also warms the disk cache.
    pairs = [(plain("one"), plugin("one", caches / f"one-{n}")) for n in range(3)]
    one = statistics.median(ours.seconds / theirs.seconds for theirs, ours in pairs)
    baseline = plain("all")
    print(f"Baseline: {baseline.seconds:.0f} s for four models in nine layouts", flush=True)
    cold = plugin("all", caches / "serial")
    show("Empty cache, one process", baseline.seconds / cold.seconds, "times faster", "goal: 2.5")
    warm = plugin("all", caches / "serial")
    show("Nothing changed", baseline.seconds / warm.seconds, "times faster", "goal: 8")
    parallel = plugin("all", caches / "parallel", "-n", "2")
    show("Empty cache, -n 2", baseline.seconds / parallel.seconds, "times faster", "goal: 3.5")
    show("One model, one layout", one, "times the plain time", "goal: at most 1.1")
    memory = cold.peak_memory / baseline.peak_memory
    show("Peak memory of one process", memory, "times the plain memory", "goal: at most 1.25")


def depth(caches: Path) -> None:
    for state in ("empty cache", "nothing changed"):
        shallow, deep = plugin("shallow", caches / "shallow"), plugin("deep", caches / "deep")
        show(f"Ten times as deep, {state}", deep.seconds / shallow.seconds, "times DS-CNN's time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["goals", "depth"], help="default: both")
    part = parser.parse_args().part
    with tempfile.TemporaryDirectory() as folder:
        for measure in (goals, depth):
            if part in (None, measure.__name__):
                measure(Path(folder))
