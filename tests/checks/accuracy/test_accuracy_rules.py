"""How accuracy is counted and judged, without lowering anything."""

import pytest
import torch
from torch import nn

from pytest_delegation import DelegationSetupError
from pytest_delegation.checks.accuracy.causes import misfit_of
from pytest_delegation.checks.accuracy.meter import SqnrMeter, alternative_meters, parts_of
from pytest_delegation.checks.accuracy.metric import AnyBatch
from pytest_delegation.checks.verdict import judge
from pytest_delegation.core.options import Options, checked_keys
from pytest_delegation.execute.graphs.quantization import Span
from pytest_delegation.execute.graphs.runnable import GraphRunner, RunnableGraph
from pytest_delegation.model.data import spread
from pytest_delegation.model.example import Inputs
from pytest_delegation.model.model import Method
from ready_findings import numerics
from records import U55, CpuOp, Findings, accuracy
from support import describe_failure
from tiny_models import Conv, image


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, scale=1.0):
        return self.function(x * scale)


def exported(function, x):
    return RunnableGraph(torch.export.export(Calls(function), (x,)))


def verdict(found, findings=None, **keys):
    findings = Findings(delegates=1, accuracy=found, **findings or {})
    return judge(findings, Options().updated(checked_keys(keys)), U55)


def median_sqnr(exact, rounded):
    tally = SqnrMeter(0, None, None)
    tally.add(0, exact, rounded, len(exact), range(len(exact)))
    return tally.median()[0]


@pytest.mark.parametrize(
    ("found", "keys", "status", "warned"),
    [
        (accuracy(2.9), {}, "degraded", False),
        (accuracy(3.0), {}, "delegated", True),
        (accuracy(10.0), {}, "delegated", False),
        (accuracy(6.0), {"min_sqnr": 5}, "delegated", False),
        (accuracy(19.9), {"min_sqnr": 20}, "degraded", False),
        (accuracy(-200.0), {"min_sqnr": "off"}, "delegated", False),
        (accuracy(0.0, proves_little=True), {}, "delegated", True),
        (accuracy(0.0, proves_little=True), {"min_sqnr": 20}, "degraded", False),
        (accuracy(40.0), {"min_agreement": 0.9}, "delegated", False),
        (accuracy(40.0), {"min_agreement": 0.91}, "degraded", False),
    ],
)
def test_limits(found, keys, status, warned):
    result = verdict(found, **keys)
    assert (result.status, bool(result.warnings)) == (status, warned)


def test_a_drop_that_equals_its_limit_passes():
    found = accuracy(40.0, metric_float=0.98, metric_quantized=0.97)
    assert verdict(found).status == verdict(found, max_metric_drop=0.01).status == "delegated"
    assert "falls by 0.01, from 0.98 to 0.97" in describe_failure(verdict(found, max_metric_drop=0))


def test_the_text_shows_every_fault(checked_cases, start_check):
    start_check(Conv(), image())
    wrong = numerics(checked_cases[0].case, steps_off=250)
    others = {"cpu_ops": (CpuOp(op="aten.sort"),), "numerics": wrong, "lost_initial_values": ("h",)}
    text = describe_failure(verdict(accuracy(0.0), others, max_delegates=0))
    for fault in ("aten.sort", "250 steps", "buffer h", "0 dB", "in head (Head)", "max_delegates"):
        assert fault in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_sqnr": "none"}, 'a number of dB, or "off"'),
        ({"min_sqnr": float("nan")}, "a number of dB"),
        ({"min_sqnr": False}, "a number of dB"),
        ({"min_agreement": 95}, "a share from 0 to 1"),
        ({"max_metric_drop": 0.1}, "needs a metric"),
        ({"metric": 0.98}, "must be a function"),
        ({"evaluation": []}, "The evaluation data is empty"),
        ({"evaluation": [image(), image(channels=4)]}, "Evaluation sample 1 has shape"),
    ],
)
def test_misuse(start_check, options, message):
    with pytest.raises(DelegationSetupError, match=message):
        start_check(Conv(), image(), **options)


def test_no_one_sample_sways_the_figure():
    exact = torch.cat([torch.randn(5, 16), torch.randn(1, 16) * 1000])
    only_the_large_kept, only_the_large_lost = exact.clone(), exact * 1.01
    only_the_large_kept[:5] = only_the_large_lost[5] = 0
    assert median_sqnr(exact, only_the_large_kept) == 0
    assert median_sqnr(exact, only_the_large_lost) == 40


def test_a_probability_that_is_mostly_near_zero_is_not_ruined():
    exact = torch.tensor([0.001] * 9 + [0.9])[:, None]
    assert median_sqnr(exact, (exact * 255).round() / 255) > 30
    assert median_sqnr(exact, torch.full_like(exact, 0.5)) < 3


def test_one_value_that_happens_to_be_near_zero_is_not_ruined():
    tally = SqnrMeter(0, None, None)
    tally.add(0, torch.tensor([[0.002]]), torch.tensor([[0.0]]), 1, range(1))
    assert (tally.has_few_values, tally.median()[0]) == (True, 0)
    tally.note_typical([torch.tensor([[0.5]]), torch.tensor([[-0.7]])])
    assert tally.median()[0] > 30


@pytest.mark.parametrize(("size_of_the_rest", "telling"), [(0.3, True), (0.001, False)])
def test_a_few_large_tokens_do_not_hide_that_the_rest_are_lost(size_of_the_rest, telling):
    exact = torch.randn(1, 12, 16)
    exact[0, 3:] *= size_of_the_rest
    rounded = exact.clone()
    rounded[0, 3:] = 0
    whole = SqnrMeter(0, None, None)
    (by_row,) = alternative_meters(whole, exact)
    for tally in (whole, by_row):
        tally.add(0, exact, rounded, 1, range(1))
    assert whole.median()[0] > 3
    assert (by_row.median()[0], by_row.is_worth_reporting) == (0, telling)


def test_nan_from_the_quantized_model_is_a_total_loss():
    assert median_sqnr(torch.ones(1, 4), torch.tensor([[1, 1, 1, torch.nan]])) == -200


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: x + 1, []),
        (lambda x: torch.cat([x, x[:, :1]], 1).sigmoid(), ["channels 0-2", "channel 3"]),
        (lambda x: torch.cat([x, x], 1).permute(0, 2, 1), ["0-2 of dim 2", "3-5 of dim 2"]),
        (lambda x: torch.stack([x, -x], -1).flatten(1), ["part 1 of 2", "part 2 of 2"]),
        (lambda x: torch.cat([x, x], 1).sum(1), []),
        (
            lambda x: torch.cat([torch.cat([x, x], 1), x], 1),
            ["channels 0-2", "channels 3-5", "channels 6-8"],
        ),
    ],
)
def test_parts_of_an_output(function, names):
    assert list(parts_of(exported(function, torch.randn(1, 3, 4)).outputs[0])) == names


@pytest.mark.parametrize(
    ("span", "misfit"),
    [((-3, 3), None), ((0, 0.5), None), ((0, 255), "far outside"), ((0, 0.01), "a sliver of")],
)
def test_a_range_against_the_calibrated_one(span, misfit):
    assert misfit_of(Span(*span), Span(-1, 1)) == misfit


def test_a_spread_reaches_all_of_the_data():
    assert [number for number, _ in spread(range(100), 4)] == [0, 25, 50, 75]
    assert [number for number, _ in spread(range(3), 8)] == [0, 1, 2]


def test_the_model_that_a_metric_gets_takes_any_batch_size():
    example = torch.randn(3, 4)
    program = exported(lambda x: {"doubled": x * 2}, example)
    method = Method(module=Calls(None), example=Inputs.of(example))
    model = AnyBatch(program, method, GraphRunner({"forward": program})).eval()
    assert next(model.parameters()).device.type == "cpu"
    for rows in (1, 3, 7):
        x = torch.randn(rows, 4)
        assert torch.equal(model(x=x)["doubled"], x * 2)
    with pytest.raises(DelegationSetupError, match="Only the batch size"):
        model(torch.randn(3, 5))
    with pytest.raises(DelegationSetupError, match="other arguments than the example's"):
        model(example, scale=2.0)
