"""Time the plugin against the plain loop, as whole processes, one after another."""

import argparse
import statistics
import tempfile
from pathlib import Path

from processes import Measured, pytest, python

ROUNDS = 3


def plain(workload: str) -> Measured:
    return python("plain_loop.py", WORKLOAD=workload)


def plugin(workload: str, cache: Path, *options: str, quantizer: str = "") -> Measured:
    return pytest("marked_tests.py", cache, *options, WORKLOAD=workload, QUANTIZER=quantizer)


def one_round(caches: Path, with_quantizer: Path) -> dict[str, float]:
    baseline = plain("all")
    print(f"The plain loop took {baseline.seconds:.0f} s", flush=True)
    runs = {
        "Empty cache, one process": (cold := plugin("all", caches / "serial")),
        "Nothing changed": plugin("all", caches / "serial"),
        "Nothing changed, with a quantizer": plugin("all", with_quantizer, quantizer="plain"),
        "The same, if it reads the environment": plugin("all", with_quantizer, quantizer="opaque"),
        "Empty cache, -n 2": plugin("all", caches / "load", "-n2"),
        "The same, with --dist worksteal": plugin(
            "all", caches / "steal", "-n2", "--dist=worksteal"
        ),
    }
    ratios = {
        f"{name} (times faster)": baseline.seconds / run.seconds for name, run in runs.items()
    }
    one = plugin("one", caches / "one").seconds / plain("one").seconds
    return ratios | {
        "One model, one layout (times the time)": one,
        "Peak memory, children included (times the memory)": cold.peak_memory
        / baseline.peak_memory,
    }


def ratios(caches: Path) -> None:
    # Both functions quantize alike, so this fills the cache for both. It also warms the disk's.
    plugin("all", filled := caches / "quantizer", quantizer="plain")
    rounds = [one_round(caches / f"round-{number}", filled) for number in range(ROUNDS)]
    for name in rounds[0]:
        found = [each[name] for each in rounds]
        print(f"{name:<58}{statistics.median(found):6.2f}  ({min(found):.2f} to {max(found):.2f})")


def depth(caches: Path) -> None:
    for state in ("empty cache", "nothing changed"):
        shallow, deep = plugin("shallow", caches / "shallow"), plugin("deep", caches / "deep")
        print(f"Ten times as deep, {state}: {deep.seconds / shallow.seconds:.2f} times the time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["ratios", "depth"], help="default: both")
    part = parser.parse_args().part
    with tempfile.TemporaryDirectory() as folder:
        for measure in (ratios, depth):
            if part in (None, measure.__name__):
                measure(Path(folder))
