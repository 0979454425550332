"""Models that come converted, as after training with quantization."""

import pytest
import torch
from executorch.backends.arm import quantizer as arm
from executorch.backends.arm.ethosu import EthosUCompileSpec
from torch import nn
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

from pytest_delegation import DelegationSetupError
from small_models import Detector
from support import describe_failure, only_on
from tiny_models import Conv, image


def prepared(model, x, *, qat=False):
    quantizer = arm.EthosUQuantizer(EthosUCompileSpec("ethos-u55-128"))
    quantizer.set_global(arm.get_symmetric_quantization_config(is_qat=qat))
    graph = torch.export.export(model.train(qat), (x,)).module(check_guards=False)
    graph = (prepare_qat_pt2e if qat else prepare_pt2e)(graph, quantizer)
    graph(x)
    return graph


def converted(model, x, **how):
    return move_exported_model_to_eval(convert_pt2e(prepared(model, x, **how)))


def test_lost_scores_fail_by_default(check):
    x = image() * 4
    result = check(converted(Detector(), x), x, fixes=True)
    assert (result.status, result.accuracy.against) == ("degraded", "unrounded")
    assert result.accuracy.worst_layers[0].op == "aten.cat.default"
    assert "channels 4-9: 0 dB (min_sqnr: 3)" in describe_failure(result)
    assert not result.quick_trials


@pytest.mark.plumbing
@pytest.mark.parametrize("factor", [10, 0.001, 0])
def test_an_example_unlike_the_training_data_is_no_alarm(check, factor):
    """A trained model may rely on its clipping, and its example may be a placeholder."""
    model = converted(nn.Conv2d(3, 4, 3, bias=False), image())
    assert check(model, image() * factor).status == "delegated"


@pytest.mark.plumbing
def test_min_metric(check):
    x = image(4)
    model = converted(Conv(), x[:1])

    def metric(model):
        return model(x).abs().mean()

    score = check(model, x[:1], metric=metric, min_metric=0).accuracy.metric_quantized
    assert score == pytest.approx(float(sum(model(each).abs().mean() for each in x.split(1)) / 4))
    assert check(model, x[:1], metric=metric, min_metric=score).status == "delegated"
    failure = check(model, x[:1], metric=metric, min_metric=2 * score)
    assert [each.name for each in failure.shortfalls] == ["min_metric"]
    assert "It misses the limit without rounding too" in describe_failure(failure)


@pytest.mark.parametrize("qat", [True, False])
def test_a_model_that_was_never_converted_is_refused(check, qat):
    with pytest.raises(DelegationSetupError, match="never converted"):
        check(prepared(Conv(), image(), qat=qat), image())


@only_on((1, 6))
def test_the_float_bias_of_a_folded_batch_norm(check):
    x = image()
    model = converted(nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4)), x, qat=True)
    failure = check(model, x, fixes=True)
    assert "its bias is a float" in failure.cpu_ops[0].reason
    (fix,) = [fix for fix in failure.fixes if fix.helps]
    exec("\n".join([*fix.definitions, fix.code]), names := {"model": model})
    assert check(names["model"], x).status == fix.status == "delegated"
