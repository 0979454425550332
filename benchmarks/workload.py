"""The models of the benchmarks. WORKLOAD in the environment chooses which, in which layouts."""

import os
from pathlib import Path

import torch
from torch import nn

from mlperf_tiny import ARCHITECTURES, DSCNN, initialised
from pytest_delegation.core.options import LAYOUT_NAMES
from scale import scaled

TARGET = "ethos-u55-128"


class OneConvolution(nn.Sequential):
    input_shape = (1, 3, 8, 8)

    def __init__(self):
        super().__init__(nn.Conv2d(3, 8, 3))


def deep_ds_cnn() -> DSCNN:
    """Ninety-one layers of convolution, against the nine of DS-CNN."""
    return DSCNN(blocks=45)


_WORKLOADS = {
    "all": (ARCHITECTURES, LAYOUT_NAMES),
    "one": ([DSCNN], ["contiguous"]),
    "shallow": ([DSCNN], LAYOUT_NAMES),
    "deep": ([deep_ds_cnn], LAYOUT_NAMES),
}
MODELS, LAYOUTS = scaled(
    _WORKLOADS[os.getenv("WORKLOAD", "all")], ([OneConvolution], ["contiguous"])
)


def file_of(make_model) -> Path:
    """Where plain_loop.py leaves the model's `.pte`."""
    return Path(os.environ["PROGRAMS"], f"{make_model.__name__}.pte")


def build(make_model):
    torch.manual_seed(0)
    model = make_model()
    return initialised(model, model.input_shape), torch.randn(model.input_shape)
