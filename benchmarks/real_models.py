"""Check public models as a user would, through pytest, and time that against the plain recipe.

FOLDER keeps what each run has measured, so the same command resumes a benchmark that was stopped.
It needs ultralytics, torchvision, timm and transformers.

`FOLDER --jobs 2` takes about 50 minutes, with one thread for each job. The clock starts once the
model is built, so it has the import of ExecuTorch and not that of torch or the model's library. The
verdict counts once it stands in the JSON report. Where the plain recipe fails, its time until then
counts.
"""

import argparse
import json
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from processes import pytest
from public_models import HELD_OUT, MODELS
from scale import scaled

TARGETS = scaled(["ethos-u55-128", "ethos-u85-256"], ["ethos-u55-128"])
TESTS = "real_model_tests.py"
STEPS = ("plain", "first", "rerun")
_SECONDS_BETWEEN_LOOKS = 0.2


def run_step(step, model, target, folder):
    notes, report = folder / "notes.json", folder / "report.json"
    if step == "first":
        shutil.rmtree(folder / "cache", ignore_errors=True)
    report.unlink(missing_ok=True)
    notes.unlink(missing_ok=True)
    test = f"{TESTS}::test_{'plain' if step == 'plain' else 'plugin'}"
    variables = {"MODEL": model, "TARGET": target, "NOTES": str(notes), "OMP_NUM_THREADS": "1"}
    diagnosed_at = None
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(
            pytest, test, folder / "cache", f"--delegation-json={report}", **variables
        )
        while not run.done():
            # A failure is in the report before its search begins.
            if not diagnosed_at and report.exists() and '"nodeid"' in report.read_text():
                diagnosed_at = report.stat().st_mtime
            wait([run], _SECONDS_BETWEEN_LOOKS)
    found = json.loads(notes.read_text()) if notes.exists() else {}
    if step == "plain" and found and "seconds" not in found:
        # A crash of Vela takes the plain recipe's process with it.
        return {"seconds": time.time() - found["began"]}
    run.result()
    seconds = min(found["seconds"], diagnosed_at - found["began"]) if diagnosed_at else None
    cases = json.loads(report.read_text())["cases"]
    return found | {"to_diagnosis": seconds or found["seconds"], "case": next(iter(cases), None)}


def measured(model, target, folder, steps):
    (folder := folder / f"{model}-{target}").mkdir(parents=True, exist_ok=True)
    files = {step: folder / f"{step}.json" for step in steps}
    for step, file in files.items():
        if not file.exists():
            file.write_text(json.dumps(run_step(step, model, target, folder)))
    return {step: json.loads(file.read_text()) for step, file in files.items()}


def best_fix(case):
    """What mends the model for its own target goes before another NPU."""
    fixes = [fix for fix in case["fixes"] if fix["helps"]]
    own = [fix for fix in fixes if not fix["code"].startswith("target=")]
    if any(fix["status"] == "delegated" for fix in own):
        return "passes"
    return "mends a part" if own else "another NPU" if fixes else "none"


def row(model, target, plain, first, rerun):
    case = first["case"]
    has_failed = case["status"] != "delegated"
    cells = [
        f"`{model}`",
        target.split("-")[1].upper(),
        f"`{case['status']}`",
        f"{plain['seconds']:.0f}",
        f"{first['to_diagnosis']:.0f}",
        f"{first['seconds']:.0f}" if has_failed else "",
        best_fix(case).capitalize() if has_failed else "",
        f"{rerun['seconds']:.1f}" + (", exports" if rerun["exported_or_lowered"] else ""),
    ]
    return f"| {' | '.join(cells)} |"


def summary(runs):
    def ratios(name, found):
        if not found:
            return f"{name}: none"
        mean = statistics.geometric_mean(found)
        return f"{name}: {mean:.2f} ({min(found):.2f} to {max(found):.2f})"

    failed = [each["first"] for each in runs if each["first"]["case"]["status"] != "delegated"]
    yield ratios(
        "The diagnosis, in times of the plain recipe",
        [each["first"]["to_diagnosis"] / each["plain"]["seconds"] for each in runs],
    )
    yield ratios(
        "A failure with its search, in times of the diagnosis",
        [each["seconds"] / each["to_diagnosis"] for each in failed],
    )
    yield ratios(
        "The rerun, times faster than the plain recipe",
        [each["plain"]["seconds"] / each["rerun"]["seconds"] for each in runs],
    )
    mended = sum(best_fix(each["case"]) == "passes" for each in failed)
    slow = sum(each["rerun"]["exported_or_lowered"] for each in runs)
    yield f"{len(failed)} of {len(runs)} fail, {mended} get a fix that passes, {slow} reruns export"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", action="append", choices=MODELS, help="default: all models")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--jobs", type=int, default=1, help="how many models run at once")
    options = parser.parse_args()
    pairs = [(model, target) for model in options.only or MODELS for target in TARGETS]
    with ThreadPoolExecutor(options.jobs) as jobs:
        found = jobs.map(
            lambda pair: measured(*pair, options.folder.resolve(), options.steps), pairs
        )
        results = dict(zip(pairs, found, strict=True))
    for title, is_held_out in (("Tuned on", False), ("Held out", True)):
        runs = {
            pair: each for pair, each in results.items() if (pair[0] in HELD_OUT) == is_held_out
        }
        if runs and set(options.steps) == set(STEPS):
            print(title, *(row(*pair, **each) for pair, each in runs.items()), sep="\n")
            print(*summary(list(runs.values())), "", sep="\n")
