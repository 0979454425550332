"""Check that cold, warm and uncached runs find the same, on all examples and failing models."""

import json
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RUNS = {"cold": [], "warm": [], "uncached": ["--delegation-no-cache"]}


def cases_of(name: str, folder: Path) -> list[dict]:
    report = folder / f"{name}.json"
    command = [sys.executable, "-m", "pytest", "example_models", "benchmarks/failing_models.py"]
    command += ["-pno:randomly", "-o", f"cache_dir={folder / 'cache'}", *RUNS[name], *sys.argv[1:]]
    # Which layout a fix is tried in depends on what the cache holds.
    command += ["--delegation-fixes=off"]
    subprocess.run([*command, f"--delegation-json={report}"], cwd=ROOT, stdout=subprocess.DEVNULL)
    found = json.loads(report.read_text(encoding="utf-8"))
    if not found["complete"] or not found["cases"]:
        sys.exit(f"The {name} run did not finish: {command}")
    reused = sum(case.pop("reused") for case in found["cases"])
    print(f"{name}: {len(found['cases'])} cases, {reused} reused", flush=True)
    return found["cases"]


with tempfile.TemporaryDirectory() as folder:
    runs = [cases_of(name, Path(folder)) for name in RUNS]
differences = [
    f"{cases[0]['nodeid']}: {key}: {[case[key] for case in cases]}"
    for cases in zip(*runs, strict=True)
    for key in cases[0]
    if any(case[key] != cases[0][key] for case in cases)
]
print(*differences, f"ExecuTorch {version('executorch')}: {len(differences)} differences", sep="\n")
sys.exit(bool(differences))
