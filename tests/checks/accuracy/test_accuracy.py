"""The quantized model against the float model."""

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from pytest_delegation import DelegationSetupError
from small_models import Detector
from support import describe_failure, only_on
from tiny_models import Conv, image

pytestmark = pytest.mark.plumbing


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x, mask=None):
        scores = self.q(x) @ self.k(x).transpose(1, 2)
        if mask is not None:
            scores = scores + mask * -1e9
        weights = torch.softmax(scores, -1)
        return weights @ self.v(x)


@pytest.fixture(scope="module")
def digits():
    """A trained classifier, with scikit-learn's copy of the UCI digits and their labels."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels = pixels.float() / 16
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pixels), labels).backward()
        optimizer.step()
    return model.eval(), pixels[:100], labels[:100]


@pytest.mark.essential
def test_scores_that_share_a_scale_with_boxes(check):
    result = check(Detector(), image() * 4)
    whole, _, scores = result.accuracy.outputs
    assert (result.status, result.numerics.matches) == ("degraded", True)
    assert whole.sqnr_db > 30
    assert (scores.part, scores.sqnr_db) == ("channels 4-9", 0)
    text = describe_failure(result)
    assert "Detector is ruined by quantization" in text
    assert "output 0, channels 4-9: 0 dB (min_sqnr: 3). Every value became 0." in text
    assert "return torch.cat([boxes, scores], 1)" in text
    assert "share one scale" in result.accuracy.worst_layers[0].cause
    assert 'min_sqnr="off"' in text
    assert "alibrat" not in text


@only_on((1, 1), (1, 6))
def test_a_mask_with_a_huge_constant(check):
    mask = (torch.arange(12) >= 10).float().expand(1, 12, 12).clone()
    result = check(Attention(), (torch.randn(1, 12, 16), mask))
    layer = result.accuracy.worst_layers[0]
    assert (result.status, layer.op) == ("degraded", "aten.add.Tensor")
    assert "mask * -1e9" in layer.source_line
    assert "A huge constant, -1e+09" in layer.cause
    assert "alibrat" not in describe_failure(result)


@only_on((1, 1))
def test_a_softmax_that_overflows(check):
    result = check(Attention(), torch.randn(1, 12, 16) * 1.5)
    layer = result.accuracy.worst_layers[0]
    assert (result.status, layer.op) == ("degraded", "aten.exp.default")
    assert "torch.softmax" in layer.source_line
    assert "round to zero" in layer.cause


def test_a_constant_that_rounds_to_zero(check):
    class Rescales(Conv):
        def forward(self, x):
            small = x * 1e-6
            return self.conv(small * 1e6)

    result = check(Rescales(), image())
    layer = result.accuracy.worst_layers[0]
    assert (result.status, layer.source_line) == ("degraded", "small = x * 1e-6")
    assert "Its constant 1e-06 rounds to zero" in layer.cause


def test_channels_of_unlike_ranges(check):
    model = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.Conv2d(4, 4, 1, groups=4, bias=False))
    # The smallest channel is the one that matters.
    model[0].weight.data[3] *= 1e-3
    model[1].weight.data.view(-1)[:] = torch.tensor([0.1, 0.1, 0.1, 1e3])
    result = check(model, image())
    layer = result.accuracy.worst_layers[0]
    assert (result.status, layer.module) == ("degraded", "0")
    assert "1 of 4 stay below 1/16" in layer.cause


def test_scores_that_are_lost_behind_their_common_offset(check):
    """As in a pretrained MobileNetV3, whose logits all lie near 4."""
    model, x = nn.Linear(16, 32), torch.randn(4, 16)
    nn.init.constant_(model.bias, 3.0)
    result = check(model, x[:1], calibration=torch.randn(8, 16) * 0.01, evaluation=x)
    whole, centred = result.accuracy.outputs
    assert (result.status, whole.sqnr_db > 10) == ("degraded", True)
    assert (centred.part, centred.sqnr_db < 3) == ("around its mean", True)


def test_calibration_data_that_is_too_large(check, digits):
    model, pixels, _ = digits
    judged = check(model, pixels[:1], calibration=pixels * 255, evaluation=pixels)
    assert (judged.status, judged.accuracy.samples) == ("degraded", 100)
    assert judged.accuracy.agreement < 0.7
    assert "0 to 1, a sliver of the calibrated 0 to 255" in describe_failure(judged)

    unjudged = check(model, pixels[:1], calibration=pixels * 255)
    assert (unjudged.status, unjudged.accuracy.samples) == ("delegated", 32)
    assert "a sliver of the calibration data's 0 to 255" in unjudged.warnings[0]


def test_calibration_data_that_is_too_small(check, digits):
    model, pixels, _ = digits
    result = check(model, pixels[:1], calibration=pixels / 255, evaluation=pixels[:4])
    assert result.status == "degraded"
    assert "It clips" in result.accuracy.worst_layers[0].cause
    assert "far outside" in result.accuracy.calibration_problem


def test_metric_and_agreement(check, digits):
    model, pixels, labels = digits

    def top_one(model):
        return (model.eval()(pixels).argmax(1) == labels).float().mean()

    limits = {"metric": top_one, "max_metric_drop": 0.02, "min_agreement": 0.95}
    sound = check(model, pixels[:3], calibration=pixels, evaluation=pixels, **limits)
    assert (sound.status, sound.warnings, sound.accuracy.samples) == ("delegated", (), 100)
    assert sound.accuracy.metric_float == top_one(model) > 0.95

    # Asked for by name, accuracy is judged even where numbers are not compared.
    options = {"evaluation": pixels, "numerics": "off", "min_sqnr": "off", **limits}
    ruined = check(model, pixels[:3], calibration=pixels * 255, **options)
    assert [missed.name for missed in ruined.shortfalls] == ["min_agreement", "max_metric_drop"]
    assert ruined.accuracy.metric_quantized < 0.7


def test_one_large_sample_does_not_drown_the_others(check):
    calibration = torch.cat([image(batch=7), image() * 1000])
    result = check(Conv(), image(batch=2), calibration=calibration)
    assert result.status == "degraded"
    assert "far larger than the rest" in result.accuracy.calibration_problem


def test_an_output_that_has_vanished_only_warns(check):
    model = nn.Linear(8, 8, bias=False)
    model.weight.data *= 1e-9
    result = check(model, torch.randn(1, 8))
    assert (result.status, result.accuracy.sqnr_db) == ("delegated", 0)
    assert "the float output has itself vanished" in " ".join(result.warnings)


def test_a_state_of_zeros_throughout_calibration_warns(check):
    class Cell(nn.Linear):
        def forward(self, x, state):
            return super().forward(x) + state

    samples = [(torch.randn(1, 8), torch.zeros(1, 8)) for _ in range(3)]
    result = check(Cell(8, 8), samples[0], calibration=samples)
    assert result.status == "delegated"
    assert [warning[:35] for warning in result.warnings] == ["Input 1 is 0 throughout calibration"]


def test_a_limit_that_cannot_be_measured_is_refused(check):
    model, x = nn.Linear(8, 1), torch.randn(1, 8)
    with pytest.raises(DelegationSetupError, match="needs a first output with class scores"):
        check(model, x, min_agreement=0.9)
    for metric, message in [(lambda _: float("nan"), "one finite"), (lambda _: 1 / 0, "ZeroDiv")]:
        with pytest.raises(DelegationSetupError, match=message):
            check(model, x, metric=metric)


def test_weights_are_blamed_by_their_harm_to_a_sound_model_too(check):
    model = nn.Sequential(nn.Linear(32, 8, bias=False), nn.Linear(8, 8, bias=False)).eval()
    # One large weight in each row makes the others coarse, and its input is always zero.
    model[0].weight.data[:, 0] = 8
    x = torch.randn(4, 32).index_fill(1, torch.tensor(0), 0)
    result = check(model, x)
    worst = result.accuracy.worst_layers[0]
    assert (result.status, worst.module) == ("delegated", "0")
    assert worst.cause.startswith("The loss is in its weights")
    assert worst.output_sqnr_db == pytest.approx(result.accuracy.sqnr_db, abs=1)
    assert worst in result.accuracy.charted_layers


@pytest.mark.parametrize("limit", [{"min_sqnr": 20}, {}], ids=["20 dB", "default"])
def test_samples_far_below_the_limit_fail_though_the_median_meets_it(check, limit):
    model, data = nn.Linear(16, 8).eval(), torch.randn(20, 16)
    loud = data.clone()
    loud[3:12] *= 100
    result = check(model, data[:4], calibration=data, evaluation=loud, **limit)
    (output,) = result.accuracy.outputs
    assert (result.status, result.accuracy.sqnr_db > 30) == ("degraded", True)
    assert sorted(each.sample for each in output.outliers) == list(range(3, 12))
    text = describe_failure(result)
    assert "is the median, but more than a twentieth of the samples are below" in text
    assert all(f"{each.sample} ({each.sqnr_db:g} dB)" in text for each in output.outliers)
    assert "Calibration does not suit this data" in text


def test_one_outlier_in_twenty_passes_and_a_quiet_sample_is_none(check):
    model, data = nn.Linear(16, 8, bias=False).eval(), torch.randn(20, 16)
    mixed = data.clone()
    mixed[:8] /= 1000
    mixed[19] *= 100
    result = check(model, data[:1], calibration=data, evaluation=mixed, min_sqnr=20)
    assert (result.status, [o.sample for o in result.accuracy.outputs[0].outliers]) == (
        "delegated",
        [19],
    )
    mixed[18] *= 100
    assert check(model, data[:1], calibration=data, evaluation=mixed, min_sqnr=20).shortfalls
