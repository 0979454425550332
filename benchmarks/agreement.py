"""Check that runs with the cache find what runs without it find.

`examples` runs all examples and failing models cold, warm and uncached. `edits` changes a project
with a `lower` function step by step, and after each step holds its one cache against no cache.
`library` does the same for a model with a branch that only export takes.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import nn

from scale import scaled

HERE = Path(__file__).resolve().parent
NO_CACHE = "--delegation-no-cache"


def cases_of(name, folder, *arguments, cwd=HERE.parent, variables=None, is_all_cached=False):
    """The cases of one run, without the two keys that speak of the cache."""
    report = folder / "report.json"
    command = [sys.executable, "-m", "pytest", *arguments, "-pno:randomly"]
    # Which layout a fix is tried in depends on what the cache holds.
    command += ["-o", f"cache_dir={folder / 'cache'}", "--delegation-fixes=off"]
    subprocess.run(
        [*command, f"--delegation-json={report}"],
        cwd=cwd,
        env=os.environ | (variables or {}),
        stdout=subprocess.DEVNULL,
    )
    found = json.loads(report.read_text(encoding="utf-8"))
    if not found["complete"] or not found["cases"]:
        sys.exit(f"The run did not finish: {command}")
    reused = sum(case.pop("reused") for case in found["cases"])
    slow = sum(bool(case.pop("not_cached")) for case in found["cases"])
    print(f"{name}: {len(found['cases'])} cases, {reused} reused, {slow} not cached", flush=True)
    if slow and is_all_cached:
        sys.exit("A case that is not cached shows nothing about the cache.")
    return found["cases"]


def differences(*runs):
    return [
        f"{cases[0]['nodeid']}: {key}: {[case[key] for case in cases]}"
        for cases in zip(*runs, strict=True)
        for key in cases[0]
        if any(case[key] != cases[0][key] for case in cases)
    ]


def examples(folder, options):
    failing = "benchmarks/failing_models.py"
    tests = scaled(["example_models", failing], [failing, "-k", "Sorts and given"])
    runs = {"cold": [], "warm": [], "uncached": [NO_CACHE]}
    return differences(*(cases_of(n, folder, *tests, *options, *own) for n, own in runs.items()))


def replace_in(file, old, new):
    def edit(project):
        text = (project / file).read_text()
        assert old in text
        (project / file).write_text(text.replace(old, new))

    return edit


def write_frames(project, loudness=3):
    frames = np.random.default_rng(0).standard_normal((4, 3, 16, 16), dtype=np.float32)
    np.save(project / "frames.npy", loudness * frames)


def write_weights(project, factor=1.01):
    """With 1, they are those of the test's own model."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3))
    torch.save({n: factor * each for n, each in model.state_dict().items()}, project / "weights.pt")


PATCH = """
from executorch.backends.arm.ethosu import EthosUPartitioner
init = EthosUPartitioner.__init__
def init_with_a_flag(self, spec):
    spec.compiler_flags.append("--cpu-tensor-alignment=1024")
    init(self, spec)
EthosUPartitioner.__init__ = init_with_a_flag
"""
EDITS = {
    "the calibration data": write_frames,
    "the checkpoint": write_weights,
    "a file of options": replace_in("options.json", "[]", '["--optimise=Size"]'),
    "the ini file": replace_in("board.ini", "core_clock=", "core_clock=1"),
    "the function, after it lowers": replace_in("export_script.py", "ment=128", "ment=4096"),
    "the function, before it lowers": replace_in("export_script.py", ".split(1)", ".split(1)[:1]"),
    "a helper in another file": replace_in("export_helpers.py", "/ 1.0", "/ 2.0"),
    "an enum": replace_in("export_helpers.py", "= Scales.PER_CHANNEL", "= Scales.PER_TENSOR"),
    "a global": replace_in("export_helpers.py", "IO = False", "IO = True"),
    "the environment": lambda project: {"VELA_FLAGS": "--cpu-tensor-alignment=256"},
    "a patch of ExecuTorch": replace_in("export_helpers.py", "\nWEIGHTS", f"{PATCH}\nWEIGHTS"),
}


def write_offset(project, offset=0.5):
    np.float32([offset]).tofile(project / "offset.bin")


LIBRARY_EDITS = {
    "a name in the config": replace_in("library_layers.py", '"relu"', '"hardswish"'),
    "a file that NumPy reads": write_offset,
    "a setting that only export reads": replace_in("library_layers.py", "limit=6.0", "limit=0.9"),
    "a global that only export reads": replace_in("library_layers.py", ": 1.0}", ": 0.5}"),
    "a variable that only export reads": lambda project: {"GAIN": "0.5"},
    "a file that only export reads": replace_in("gain.txt", "1", "0.5"),
    "a method that only export calls": replace_in("library_layers.py", "+ 0.0", "+ 0.25"),
}


def edits(folder, options):
    return step_by_step(folder, options, "export_tests.py", EDITS)


def library(folder, options):
    return step_by_step(folder, options, "library_tests.py", LIBRARY_EDITS, is_all_cached=True)


def step_by_step(folder, options, tests, steps, is_all_cached=False):
    project = shutil.copytree(HERE / "edited_project", folder / "project")
    shutil.copy(HERE.parent / "example_models/board.ini", project)
    (project / "options.json").write_text('{"flags": []}')
    write_frames(project, loudness=1)
    write_weights(project, factor=1)
    write_offset(project, offset=0.1)
    (project / "gain.txt").write_text("1")
    variables = {"PYTHONPATH": str(HERE)}

    def run(name, *own):
        arguments = (tests, *options, *own)
        return cases_of(
            name, folder, *arguments, cwd=project, variables=variables, is_all_cached=is_all_cached
        )

    found, before = [], run("At first")
    for name in scaled(list(steps), list(steps)[:1]):
        variables |= steps[name](project) or {}
        after = run(f"After a change of {name}")
        again = [run(each) for each in scaled(["    again"], [])]
        found += differences(after, *again, run("    uncached", NO_CACHE))
        if after == before or any(case["status"] != "delegated" for case in after):
            found.append(f"A change of {name} shows nothing: no finding moved, or a case failed.")
        before = after
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["examples", "edits", "library"])
    arguments, for_pytest = parser.parse_known_args()
    found = []
    for part in (examples, edits, library):
        if arguments.only in (None, part.__name__):
            with tempfile.TemporaryDirectory() as name:
                found += part(Path(name), for_pytest)
    print(*found, f"ExecuTorch {version('executorch')}: {len(found)} differences", sep="\n")
    sys.exit(bool(found))
