"""Run `pytest-delegation mend` on the public models, and time it against one check.

Each model that fails is mended. Each CNN also goes through `--minimize` for the first target.
FOLDER keeps what each run has measured, so the same command resumes a benchmark that was stopped.
It needs ultralytics, torchvision, timm and transformers.

`FOLDER --jobs 2` takes about 90 minutes. A time is that of the whole command, imports included,
against `check --fixes=off`. The goal is that four in five models pass, each within five checks. RAM
is held against the default recipe, or against the mended model where that recipe fails. The
manual's rows are from several runs. Each ratio is from one, except that of edgenext on a U55.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import pytest_delegation
from public_models import HELD_OUT, MODELS, UNTRAINED, build
from pytest_delegation.core.findings import ProgramTensor
from pytest_delegation.execute.graphs.quantization import Quantization
from real_models import TARGETS

NO_CNNS = {"edgenext", "deit_tiny", "minilm", "whisper_encoder", "mobilevit"}
# In real_models.py, the others pass on a U85, and `deit_tiny` passes on both targets.
FAIL_ON_THE_U85 = {"mobilenetv3_small", "edgenext", "minilm", "mobilevit"}
MOST_CYCLES = 1.1
MODEL_FILE = """\
import sys

sys.path.insert(0, {folder!r})
import public_models


def build():
    return public_models.build({model!r})[:2]
"""


def prepare(model, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.py").write_text(
        MODEL_FILE.format(folder=str(Path(__file__).parent), model=model)
    )
    if not (folder / "samples.npz").exists():
        columns = zip(*map(tree_leaves, build(model)[2]), strict=True)
        np.savez(folder / "samples.npz", *(torch.cat(each).numpy() for each in columns))


def command(step, model, target, folder, *options):
    """The seconds of the whole process, and its case in the JSON report."""
    notes, report = folder / f"{step}.json", folder / f"{step}_report.json"
    if not notes.exists():
        words = ["check", "--fixes=off"] if step == "check" else ["mend", f"--out={step}.py"]
        words += ["model.py:build", f"--target={target}", "--layouts=given", f"--json={report}"]
        words += [f"--bundle={step}", *options, *["--min-sqnr=off"] * (model in UNTRAINED)]
        words += ["--calibration=samples.npz"]
        began = time.perf_counter()
        with (folder / f"{step}.log").open("w") as log:
            subprocess.run(
                [sys.executable, "-m", "pytest_delegation", *words],
                cwd=folder,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                stdout=log,
                stderr=log,
            )
        seconds = time.perf_counter() - began
        (case,) = json.loads(report.read_text())["cases"]
        notes.write_text(json.dumps({"seconds": seconds, **case}))
    return json.loads(notes.read_text()) | {"step": step}


def measured(model, target, folder, minimizes):
    runs = {"check": command("check", model, target, folder)}
    if runs["check"]["status"] != "delegated":
        runs["mend"] = command("mend", model, target, folder)
    plain = runs.get("mend", runs["check"])
    if (
        minimizes
        and model not in NO_CNNS
        and target == TARGETS[0]
        and plain["status"] == "delegated"
    ):
        limit = f"--max-cycles={int(MOST_CYCLES * plain['estimates']['cycles'])}"
        runs["ram"] = command("ram", model, target, folder, "--minimize=ram", limit)
        runs["cycles"] = command("cycles", model, target, folder, "--minimize=cycles")
    return runs


def quantizations(tensors):
    """For the inputs or outputs in a JSON report. A float one has None."""
    return [Quantization.of_tensor(ProgramTensor(**each)) for each in tensors]


def real_outputs(run, folder):
    """The program's outputs for all samples, as the numbers that they stand for."""
    program = pytest_delegation.load(folder / run["step"] / run["bundle"] / "model.pte")
    (takes,) = quantizations(run["program_inputs"])
    samples = torch.from_numpy(np.load(folder / "samples.npz")["arr_0"]).split(1)
    rows = [tree_leaves(program(takes.quantize(x) if takes else x)) for x in samples]
    columns = map(torch.cat, zip(*rows, strict=True))
    outputs = zip(columns, quantizations(run["program_outputs"]), strict=True)
    return [returns.dequantize(x) if returns else x for x, returns in outputs]


def steps_off(plain, changed, folder):
    outputs = zip(real_outputs(plain, folder), real_outputs(changed, folder), strict=True)
    distances = [float((a - b).abs().max()) for a, b in outputs]
    # Dequantized values are float32, so equal integers come out a little apart. Two programs
    # with float outputs have no step, and are the same only if this gives 0.
    return max(
        round(distance / returns.scale, 4) if returns else distance
        for distance, returns in zip(
            distances, quantizations(changed["program_outputs"]), strict=True
        )
    )


def mended_row(model, target, check, mend):
    changes = "; ".join(each["summary"] for each in (mend["script"] or {}).get("changes", ()))
    cells = [
        f"`{model}`",
        target.split("-")[1].upper(),
        f"`{check['status']}`",
        f"`{mend['status']}`",
    ]
    return [*cells, f"{mend['seconds'] / check['seconds']:.1f}", changes]


def minimized_figures(folder, check, ram, cycles, mend=None):
    plain = mend or check
    return {
        "times less RAM": plain["memory"]["ram_bytes"] / ram["memory"]["ram_bytes"],
        "its cycles": ram["estimates"]["cycles"] / plain["estimates"]["cycles"],
        "least cycles": cycles["estimates"]["cycles"] / plain["estimates"]["cycles"],
        "time for RAM": ram["seconds"] / check["seconds"],
        "steps off": steps_off(plain, ram, folder),
    }


def report(results, folders):
    failed = {pair: runs for pair, runs in results.items() if "mend" in runs}
    for pair, runs in failed.items():
        print("|", " | ".join(mended_row(*pair, runs["check"], runs["mend"])), "|")
    if failed:
        passing = sum(runs["mend"]["status"] == "delegated" for runs in failed.values())
        times = [runs["mend"]["seconds"] / runs["check"]["seconds"] for runs in failed.values()]
        print(f"{passing} of {len(failed)} pass, in {statistics.geometric_mean(times):.1f} checks")
    rows = {
        p[0]: minimized_figures(folders[p], **runs) for p, runs in results.items() if "ram" in runs
    }
    for model, row in rows.items():
        print(f"{model}:", ", ".join(f"{name} {figure:.3g}" for name, figure in row.items()))
    for name in list(next(iter(rows.values()), {}))[:-1]:
        print(f"{name}: {statistics.geometric_mean(row[name] for row in rows.values()):.3g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", action="append", choices=MODELS, help="default: all models")
    parser.add_argument("--no-minimize", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="how many models run at once")
    options = parser.parse_args()
    models = options.only or [model for model in MODELS if model != "deit_tiny"]
    pairs = [(m, t) for m in models for t in TARGETS if t == TARGETS[0] or m in FAIL_ON_THE_U85]
    folders = {pair: options.folder.resolve() / "-".join(pair) for pair in pairs}
    for pair in pairs:
        prepare(pair[0], folders[pair])
    with ThreadPoolExecutor(options.jobs) as jobs:
        found = jobs.map(lambda p: measured(*p, folders[p], not options.no_minimize), pairs)
        results = dict(zip(pairs, found, strict=True))
    for title, is_held_out in (("Tuned on", False), ("Held out", True)):
        print(title)
        report({p: r for p, r in results.items() if (p[0] in HELD_OUT) == is_held_out}, folders)
