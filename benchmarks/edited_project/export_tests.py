"""Each way in which the cache can treat a `lower` function."""

import export_script
import pytest
import torch
from torch import nn

from scale import scaled

FUNCTIONS = ["followed", "reads_the_environment", "writes_its_file"]


@pytest.mark.fully_delegated("ethos-u55-128", layouts=scaled(["given", "step_slice"], ["given"]))
@pytest.mark.parametrize("function", scaled(FUNCTIONS, FUNCTIONS[:2]))
def test_function(delegation, function):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3)).eval()
    delegation.check(model, torch.randn(1, 3, 16, 16), lower=getattr(export_script, function))
