"""The test suite's failing models as marked tests, for agreement.py. Most cases fail."""

import pytest
import torch
from torch import nn

import tiny_models
from small_models import DenseBlock, FlattensWithView, KeywordSpotter
from tiny_models import Conv, image


def on_image(make_model):
    return lambda: (make_model().eval(), image())


MODELS = {
    "pooled": lambda: (KeywordSpotter().eval(), torch.rand(1, 1, 49, 10)),
    "pooled_batch": lambda: (KeywordSpotter().eval(), torch.rand(2, 1, 49, 10)),
    "view": lambda: (FlattensWithView().eval(), torch.rand(1, 3, 8, 8)),
    "conv1d": lambda: (nn.Conv1d(4, 4, 3, padding=1), torch.randn(1, 4, 4)),
    "huge_linear": lambda: (nn.Linear(70000, 2), torch.randn(1, 70000)),
    "wide_pool": lambda: (nn.Sequential(nn.AvgPool2d(8), Conv()), image(size=16)),
    "upsample": on_image(lambda: nn.Sequential(Conv(), nn.Upsample(scale_factor=3))),
    "identity": on_image(nn.Identity),
    "dense_block": on_image(DenseBlock),
    **{
        name: on_image(getattr(tiny_models, name))
        for name in ("Sorts", "Split", "Branches", "Accumulates", "CrashesVela")
    },
}


@pytest.mark.fully_delegated("ethos-u55-128")
@pytest.mark.parametrize("name", MODELS)
def test_model(delegation, name):
    delegation.check(*MODELS[name]())
