"""The models of the benchmarks. WORKLOAD in the environment chooses which, in which layouts."""

import os

import torch

from mlperf_tiny import ARCHITECTURES, DSCNN, initialised
from pytest_delegation.options import LAYOUT_NAMES

TARGET = "ethos-u55-128"


def deep_ds_cnn() -> DSCNN:
    """Ninety-one layers of convolution, against the nine of DS-CNN."""
    return DSCNN(blocks=45)


MODELS, LAYOUTS = {
    "all": (ARCHITECTURES, LAYOUT_NAMES),
    "one": ([DSCNN], ["contiguous"]),
    "shallow": ([DSCNN], LAYOUT_NAMES),
    "deep": ([deep_ds_cnn], LAYOUT_NAMES),
}[os.environ["WORKLOAD"]]


def build(make_model):
    torch.manual_seed(0)
    model = make_model()
    return initialised(model, model.input_shape), torch.randn(model.input_shape)
