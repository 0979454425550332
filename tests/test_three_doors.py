"""The marker, `check` and the command find the same."""

import json
import subprocess
import sys
from dataclasses import fields

import pytest

from pytest_delegation import Result

pytestmark = pytest.mark.plumbing

MODELS = """
from tiny_models import *
class Refuses(Conv):
    def forward(self, x):
        return self.conv(x).view(1, -1)
def delegated(): return Conv(), image()
def fallback(): return Sorts(), image()
def mismatch(): return miscompiled()
def error(): return Refuses(), image()
ALL = [delegated, fallback, mismatch, error]
"""
MARKER = """
    import nets
    @marked("ethos-u55-128", layouts="channels_last")
    @pytest.mark.parametrize("build", nets.ALL)
    def test_a(delegation, build): delegation.check(*build())
"""
WITHOUT_PYTEST = """
import dataclasses, json, sys, torch
import nets, pytest_delegation
from pytest_delegation.cli import main
for build in nets.ALL:
    name = build.__name__
    torch.manual_seed(0)
    results = pytest_delegation.check(*build(), target="ethos-u55-128", layouts="channels_last")
    with open(f"library-{name}.json", "w") as file:
        json.dump({"cases": [dataclasses.asdict(result) for result in results]}, file)
    options = ["--target=ethos-u55-128", "--layouts=channels_last", f"--json=command-{name}.json"]
    assert main(["check", f"nets.py:{name}", *options]) == (0 if name == "delegated" else 1)
assert not {"pytest", "_pytest"} & set(sys.modules)
"""
STATUSES = ["delegated", "fallback", "mismatch", "error"]


def findings(case):
    # Only this process excuses the injected fault, which the cache takes for a patch elsewhere.
    return {field.name: case[field.name] for field in fields(Result) if field.name != "not_cached"}


@pytest.mark.real
def test_same_findings_and_no_pytest(run, pytester):
    pytester.makepyfile(nets=MODELS)
    marker = [findings(case) for case in run(MARKER, "-odelegation_fixes=").cases]
    assert [case["status"] for case in marker] == STATUSES

    done = subprocess.run([sys.executable, "-c", WITHOUT_PYTEST], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for door in ("library", "command"):
        reports = [json.loads((pytester.path / f"{door}-{n}.json").read_text()) for n in STATUSES]
        assert [findings(case) for report in reports for case in report["cases"]] == marker
