"""One case through the engine, without the variants that explain a failure."""

import sys
from pathlib import Path

from pytest_delegation.api.keys import parse_keys
from pytest_delegation.api.plan import build_plan
from pytest_delegation.api.prepare import prepared
from pytest_delegation.engine.pipeline import evaluate
from pytest_delegation.engine.resources import Resources
from pytest_delegation.gate.verdict import judge
from pytest_delegation.records.settings import Settings

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "example_models"))


def open_resources():
    return Resources(Settings(use_cache=False), ROOT, "benchmark", None)


def check_once(request, resources, target="ethos-u55-128", layout="contiguous"):
    plan = build_plan(parse_keys({"target": target, "layouts": layout}))
    with prepared(request, plan.cases, resources) as model:
        findings = evaluate(model, plan.cases[0], resources).findings
    return judge(findings, plan.policy, target=target, device="NPU", layout=layout)
