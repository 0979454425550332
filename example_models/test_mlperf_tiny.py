"""The four MLPerf Tiny architectures in every layout.

All pass on ExecuTorch 1.6. On 1.1 the pooling falls back under NHWC strides, Vela rejects
`transpose`, and the autoencoder's batch norms stay on the CPU.
"""

import pytest
import torch

from mlperf_tiny import ARCHITECTURES, initialised

pytestmark = pytest.mark.parametrize("architecture", ARCHITECTURES)


@pytest.fixture
def model(architecture):
    return initialised(architecture(), architecture.input_shape)


@pytest.mark.slow
@pytest.mark.fully_delegated(target="ethos-u55-128")
def test_fully_delegated(delegation, model):
    delegation.check(model, torch.randn(model.input_shape))


def test_output_depends_on_input(architecture):
    torch.manual_seed(0)
    model = initialised(architecture(), architecture.input_shape)
    outputs = model(torch.randn(8, *model.input_shape[1:]))
    # Several steps of an 8-bit output.
    assert outputs.std(dim=0).max() > 0.02 * outputs.abs().max()
