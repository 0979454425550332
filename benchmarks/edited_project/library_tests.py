"""A model whose code no reading of its bytecode alone could follow."""

import pytest
import torch
from library_layers import Block


@pytest.mark.fully_delegated("ethos-u55-128", layouts=["given", "channels_last"])
def test_block(delegation):
    delegation.check(Block().eval(), torch.randn(1, 3, 16, 16), strict=False)
