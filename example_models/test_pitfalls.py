"""Failures worth seeing, each beside its mended model."""

import pytest
import torch
from torch import nn

from mlperf_tiny import ResNet8, initialised
from pytest_delegation import DelegationError
from small_models import (
    DenseBlock,
    Detector,
    DetectorWithTwoOutputs,
    FlattensWithReshape,
    FlattensWithView,
    PreActivationDenseBlock,
)

pytestmark = pytest.mark.fully_delegated(target="ethos-u55-128", layouts=["contiguous"])


def fails(reason):
    return pytest.mark.xfail(reason=reason, raises=DelegationError, strict=True)


@pytest.mark.fully_delegated(layouts=["channels_last"])
@pytest.mark.parametrize(
    "make_model",
    [pytest.param(FlattensWithView, marks=fails(".view rejects the layout")), FlattensWithReshape],
)
def test_flatten(delegation, make_model):
    delegation.check(make_model().eval(), torch.randn(1, 3, 8, 8))


@pytest.mark.parametrize(
    "make_model",
    [
        pytest.param(DenseBlock, marks=fails("the ReLU is lost, or stays on the CPU")),
        PreActivationDenseBlock,
    ],
)
def test_relu_before_cat(delegation, make_model):
    calibration = torch.rand(16, 3, 8, 8) * 2 - 1
    delegation.check(make_model().eval(), torch.randn(1, 3, 8, 8), calibration=calibration)


@pytest.mark.parametrize(
    "make_model",
    [pytest.param(Detector, marks=fails("quantization ruins the scores")), DetectorWithTwoOutputs],
)
def test_boxes_beside_scores(delegation, make_model):
    delegation.check(make_model().eval(), torch.randn(1, 3, 8, 8))


@pytest.mark.parametrize(
    "pool",
    [
        pytest.param(nn.AvgPool2d(8), marks=fails("a U55 pools with a stride of at most 3")),
        nn.AdaptiveAvgPool2d(1),
    ],
    ids=["AvgPool2d", "AdaptiveAvgPool2d"],
)
def test_resnet_pooling(delegation, pool):
    model = initialised(ResNet8(pool), ResNet8.input_shape)
    delegation.check(model, torch.randn(ResNet8.input_shape))
