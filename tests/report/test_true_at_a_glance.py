"""No report may suggest a check that was not made, or blame the wrong party."""

from dataclasses import replace

import pytest
import torch
from bs4 import BeautifulSoup
from torch import nn

import plain_recipe
from pytest_delegation import assert_fully_delegated
from pytest_delegation.checks.verdict import judge
from pytest_delegation.core.findings import GroupCost, ProgramRun
from pytest_delegation.core.options import checked_keys
from pytest_delegation.report import html, markdown, terminal
from records import (
    U55,
    Budget,
    Findings,
    Numerics,
    Options,
    accuracy,
    as_text,
    costing,
    entry,
    run_of,
)
from support import describe_failure, only_on, serialized
from tiny_models import Conv, image, miscompiled, sixteen_bits

FOR_PEOPLE = pytest.mark.parametrize("renderer", [terminal, markdown, html])
RIGHT = Numerics(
    runner="tosa", matches=True, max_steps=0, limit_steps=1, sqnr_db=40, comparisons=()
)
RAN = ProgramRun(runner="commands", matches=True, samples=2)


def judged(found=None, run=RAN, **keys):
    costs = costing()
    findings = Findings(
        delegates=1,
        numerics=RIGHT,
        program_run=run,
        accuracy=found or accuracy(40.0),
        estimates=costs.estimates,
        memory=costs.memory,
    )
    return reported(judge(findings, Options().updated(checked_keys(keys)), U55))


def reported(result):
    outcome = "passed" if result.passed else "failed"
    return entry(**vars(result) | {"layout": "given", "outcome": outcome})


def words(renderer, *entries):
    run = run_of(*entries)
    text = "\n".join(terminal.render(run)) if renderer is terminal else as_text(renderer, run)
    return " ".join(text.partition("What the terms mean\n<dl>")[0].split())


@FOR_PEOPLE
def test_the_verdict_says_what_was_checked(renderer):
    assert (
        "Delegation: passed Checked: placement, numerics, .pte run, accuracy, budgets. "
        "Not set: baseline."
    ) in words(renderer, judged(max_ram=5000))


@FOR_PEOPLE
def test_an_sqnr_that_was_not_judged_does_not_stand_as_a_figure(renderer):
    off = judged(accuracy(0.2), min_sqnr="off")
    text = words(renderer, off)
    assert off.not_checked == ("accuracy",)
    assert ".pte run. Not set: budgets, baseline. Not checked: accuracy, since min_sqnr is" in text
    assert "not checked" in text
    assert renderer is html or "0.2 dB" not in text
    both = words(renderer, off, replace(judged(), nodeid="test_m.py::test_b"))
    assert "Not checked: accuracy (1 of 2 passes), since min_sqnr is off." in both


def test_another_limit_checks_accuracy_and_an_output_that_proves_little_does_not():
    assert judged(min_sqnr="off", min_agreement=0.5).not_checked == ()
    faint = accuracy(40.0, proves_little=True)
    assert judged(faint).why_not_checked == {"accuracy": "no output could be judged"}
    assert judged(faint, min_sqnr=20).not_checked == ()
    skipped = replace(RAN, skipped_kernels=("mine::op",))
    assert judged(run=skipped).why_not_checked == {"program_run": "the host lacks a kernel"}


@pytest.mark.parametrize(
    ("options", "gaps"),
    [
        ({}, ()),
        ({"numerics": "off"}, ("numerics", "program_run", "accuracy")),
        ({"target": "xnnpack", "quantize": False}, ("accuracy",)),
    ],
)
def test_what_a_real_check_leaves_out(check, options, gaps):
    result = check(Conv(), image(), **options)
    assert (result.status, result.not_checked) == ("delegated", gaps)


@pytest.mark.real
def test_a_program_without_its_model_has_only_run():
    program = serialized(plain_recipe.lower(Conv(), image(), "ethos-u55-128"))
    result = assert_fully_delegated(program, target="ethos-u55-128")
    assert result.not_checked == ("numerics", "accuracy")


@only_on((1, 5), (1, 6))
@pytest.mark.essential
def test_the_lost_relu_is_executorchs_fault(check):
    from small_models import DenseBlock

    text = describe_failure(check(DenseBlock().eval(), torch.randn(1, 3, 8, 8), fixes=True))
    assert text.startswith("ExecuTorch's fault: DenseBlock computes wrong numbers")
    assert "The change only works around ExecuTorch's fault." in text


@pytest.mark.plumbing
def test_executorch_is_not_blamed_for_a_users_pass_or_tolerance(check):
    own = check(*miscompiled(), transform_passes=[lambda module: None])
    assert describe_failure(own).startswith("The fault of ExecuTorch or of your own lowering: ")
    assert check(*miscompiled(), tolerance=0).culprit == "executorch"
    # A table of 16-bit values is a few steps off by design.
    table = nn.Sequential(nn.Linear(8, 64), nn.Tanh()).eval()
    tight = check(table, 4 * torch.randn(16, 8), quantizer=sixteen_bits, tolerance=0)
    assert (tight.status, tight.culprit) == ("mismatch", "tolerance")


@FOR_PEOPLE
def test_a_program_that_vela_compiled_wrongly_shows_no_healthy_figure(renderer):
    wrong = replace(RAN, matches=False, max_steps=208, at_fault="commands", problem="Off.")
    case = judged(run=wrong)
    text = words(renderer, case)
    assert "Vela's fault: " in text
    if renderer is html:
        page = BeautifulSoup(html.render(run_of(case)), "html.parser")
        outcomes = [mark.get_text() for mark in page.select(".stages .mark")]
        assert outcomes == ["right", "wrong, by up to 208 steps"]
        assert "Largest difference" not in text
        text = page.select_one("table.figures").get_text()
    assert "dB" not in text
    assert "90 %" not in text


@FOR_PEOPLE
@pytest.mark.parametrize(
    ("found", "keys", "is_shown"),
    [
        ({}, {}, True),
        ({"samples": 1}, {}, False),
        ({"has_classes": False}, {}, False),
        ({"has_classes": False}, {"min_agreement": 0.5}, True),
    ],
)
def test_agreement_is_shown_only_where_it_means_something(renderer, found, keys, is_shown):
    text = words(renderer, judged(accuracy(40.0, **found), **keys))
    assert ("90 %" in text, "10 samples" in text) == (is_shown, is_shown)


@pytest.mark.parametrize(("last", "has_classes"), [(nn.Softmax(1), True), (nn.Sigmoid(), False)])
def test_only_a_softmax_shows_that_an_output_has_classes(check, last, has_classes):
    result = check(nn.Sequential(nn.Linear(4, 3), last).eval(), torch.randn(1, 4))
    assert result.accuracy.has_classes == has_classes


@FOR_PEOPLE
def test_the_sqnr_names_its_output_among_several(renderer):
    found = accuracy(40.0)
    scores = replace(found.outputs[0], output=1, sqnr_db=12.5)
    text = words(renderer, judged(replace(found, outputs=(*found.outputs, scores))))
    assert "12.5 dB" in text.partition("output 1")[0]
    assert "output 1" in text


def test_html_shows_the_limit_of_a_budget_that_is_met_and_blocks_before_layers():
    groups = tuple(GroupCost(name=n, cycles=9, sram_bytes=1, weight_bytes=1) for n in "ab")
    met = (Budget(name="max_ram", limit=65_536, figure=4000),)
    page = BeautifulSoup(
        html.render(run_of(costing(budgets=met, blocks=groups, op_kinds=groups))), "html.parser"
    )
    assert "meets max_ram 65,536" in page.select_one("table.figures").get_text()
    headings = [each.get_text() for each in page.select(".case h3")]
    assert headings[1:4] == ["Cost by block", "Cost by kind of op", "Cycles per layer"]
