"""The two ways to use the marker, on the model of pytorch/executorch issue 16374."""

import numpy as np
import pytest
import torch

from installed import EXECUTORCH
from pytest_delegation import DelegationError
from small_models import KeywordSpotter

ROW_MAJOR = ["contiguous", "batch_slice", "crop_slice", "step_slice"]
REORDERED = ["given", "permute", "repacked", "channels_last", "transpose"]

pytestmark = pytest.mark.fully_delegated(target="ethos-u55-128")


@pytest.fixture
def model():
    return KeywordSpotter().eval()


@pytest.fixture
def features():
    nhwc = np.random.rand(1, 49, 10, 1).astype(np.float32)
    # With one channel, .contiguous() keeps the strides of NHWC.
    return torch.from_numpy(nhwc).permute(0, 3, 1, 2).contiguous()


@pytest.mark.fully_delegated(layouts=REORDERED)
@pytest.mark.xfail(
    EXECUTORCH < (1, 3), reason="as_strided_copy on the CPU", raises=DelegationError, strict=True
)
def test_nhwc_features(delegation, model, features):
    delegation.check(model, features)


@pytest.mark.fully_delegated(layouts=["given", *ROW_MAJOR])
def test_mended_with_canonical_strides(model, features):
    """An ordinary test. The marker alone checks the model that it calls."""
    assert model(features.clone(memory_format=torch.contiguous_format)).shape == (1, 12)


@pytest.mark.skipif(EXECUTORCH < (1, 6), reason="Cortex-M needs ExecuTorch 1.6")
@pytest.mark.fully_delegated(target="cortex-m55")
def test_without_an_npu(delegation, model, features):
    """In channels-last. With layouts="contiguous", its convolution falls back to float."""
    delegation.check(model, features)
