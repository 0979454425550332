"""One model and one input, in two layouts. Only the input's strides differ."""

import pytest
import torch

from pytest_delegation import DelegationError
from small_models import KeywordSpotter


@pytest.mark.fully_delegated(target=["ethos-u55-128", "xnnpack"], layouts=["contiguous"])
def test_contiguous(delegation):
    delegation.check(KeywordSpotter(channels=3).eval(), torch.randn(1, 3, 49, 10))


@pytest.mark.fully_delegated(target="xnnpack", layouts=["channels_last"])
@pytest.mark.xfail(reason="as_strided_copy falls back", raises=DelegationError, strict=True)
def test_channels_last(delegation):
    """ExecuTorch 1.1 and 1.2 leave the same op on an Ethos-U's CPU: see test_keyword_spotter.py."""
    delegation.check(KeywordSpotter(channels=3).eval(), torch.randn(1, 3, 49, 10))
