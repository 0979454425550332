"""The search and its strategies, against a fake trial function. Nothing here is lowered."""

import math
import time
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_delegation.build.case import cases_of
from pytest_delegation.core import progress
from pytest_delegation.core.faults import Status
from pytest_delegation.core.findings import CpuOp, StageError
from pytest_delegation.core.options import Options
from pytest_delegation.core.result import Proposal, Result
from pytest_delegation.diagnose.failure import FailedCase
from pytest_delegation.diagnose.search import Candidate, Search, TrialBudget
from pytest_delegation.diagnose.source import rewrite_fixes
from pytest_delegation.execute.graphs.exported import short_name
from pytest_delegation.execute.graphs.sources import place_of
from pytest_delegation.model.example import Inputs
from pytest_delegation.model.model import Method, Model
from support import ROOT
from tiny_models import image

PASSED = Result(target="t", layout="given", status=Status.DELEGATED, delegates=1)
PROPOSAL = Proposal(summary="a change", code="changed=True")


def with_cpu_ops(*ops):
    return replace(PASSED, status=Status.FALLBACK, cpu_ops=tuple(ops)) if ops else PASSED


def search_with(results, trials=9, seconds=math.inf):
    supply = iter(results)
    return Search(PASSED, lambda model, case: next(supply), TrialBudget(trials, seconds))


def test_a_candidate_becomes_a_fix_with_what_remains():
    search = search_with([PASSED, with_cpu_ops(CpuOp(op="aten.sort.default")), None])
    helps, in_vain, unchecked = (
        search.try_candidate(Candidate(PROPOSAL, None, None)) for _ in range(3)
    )
    assert (helps.code, helps.helps, helps.remaining) == ("changed=True", True, ())
    assert (in_vain.helps, in_vain.remaining) == (False, ("on the CPU: aten.sort.default",))
    assert (unchecked, search.cut_short) == (None, False)


@pytest.mark.parametrize(("limits", "made"), [({"trials": 2}, 2), ({"seconds": -1}, 0)])
def test_no_trial_is_made_beyond_the_budget(limits, made):
    search = search_with([PASSED] * made, **limits)
    assert [search.trial(None, None, "it") for _ in range(made)] == [PASSED] * made
    assert (search.trial(None, None, "it", is_optional=True), search.cut_short) == (None, False)
    assert (search.trial(None, None, "it"), search.cut_short) == (None, True)


def test_a_trial_ends_with_the_search_at_its_next_stage(monkeypatch):
    now, stages = [0], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def trial(model, case):
        for name in ("exporting", "quantizing", "lowering"):
            with progress.stage(name):
                stages.append(name)
                now[0] += 6
        return PASSED

    search = Search(PASSED, trial, TrialBudget(9, 10))
    assert (search.trial(None, None, "it"), search.cut_short) == (None, True)
    assert (stages, search.inconclusive) == (["exporting", "quantizing"], None)


def test_a_trial_without_a_verdict_ends_the_search():
    error = StageError(stage="lower", message="It timed out.", inconclusive=True)
    search = search_with([replace(PASSED, status=Status.ERROR, error=error)])
    assert [search.trial(None, None, "it"), search.trial(None, None, "it")] == [None, None]
    assert search.cut_short


class Smooth(nn.Module):
    def forward(self, x):
        x = F.mish(x)
        return F.softshrink(x)


def rewritten(make_session, unsupported, budget):
    """The fixes on a made-up device, which leaves the ops with these names on the CPU."""

    def trial(model, case):
        graph = torch.export.export(model.module, (image(),)).graph
        places = [place_of(node, ROOT) for node in graph.nodes if short_name(node) in unsupported]
        return with_cpu_ops(*(CpuOp(**vars(place)) for place in places))

    module, (case,) = Smooth().eval(), cases_of(Options(target=("xnnpack",), layouts=("given",)))
    methods = {"forward": Method(module=module, example=Inputs.of(image()))}
    model = Model(name="Smooth", module=module, methods=methods)
    failed = FailedCase(trial(model, case), model, case, make_session(), trial)
    search = Search(failed.result, failed.trial, TrialBudget(budget, math.inf))
    return list(rewrite_fixes(failed, search)), search


@pytest.mark.real
@pytest.mark.essential
def test_the_rewrites_of_all_ops_go_into_one_trial(make_session):
    fixes, search = rewritten(make_session, {"mish", "softshrink"}, budget=1)
    assert [(fix.replaces, fix.status) for fix in fixes] == [
        ("x = F.mish(x)", "delegated"),
        ("return F.softshrink(x)", "delegated"),
    ]
    assert not search.cut_short


@pytest.mark.real
@pytest.mark.essential
def test_a_rewrite_that_brings_a_new_fault_is_refused_and_the_others_stay(make_session):
    fixes, _ = rewritten(make_session, {"mish", "softshrink", "tanh", "sigmoid", "exp"}, budget=9)
    (kept,) = [fix for fix in fixes if fix.helps]
    assert (kept.replaces, kept.status) == ("return F.softshrink(x)", "fallback")
    assert [line.split()[3] for line in kept.remaining] == ["aten.mish.default"]
    assert {fix.summary.split()[0] for fix in fixes if not fix.helps} == {"mish"}
