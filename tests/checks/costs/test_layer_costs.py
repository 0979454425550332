"""Cycles and memory by module and source line."""

import pytest
import torch
from torch import nn

from support import describe_failure
from tiny_models import Split, image


class Lopsided(nn.Module):
    """`wide` has the most work and the largest activations, and `head` the most weights."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 1)
        self.wide = nn.Conv2d(8, 64, 3, padding=1)
        self.head = nn.Linear(64, 400)
        self.eval()

    def forward(self, x):
        x = self.stem(x)
        x = x + torch.tanh(x)
        x = self.wide(x)
        x = nn.functional.max_pool2d(x, x.shape[2:], 1)
        return self.head(x.flatten(1))


def first_layer_named(text, budget):
    lines = text.partition(f"{budget}:")[2].partition("The layers")[2].splitlines()
    return f"{lines[1].strip()} {lines[2].strip()}"


@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u85-256"])
def test_layers_add_up_and_a_failed_budget_names_the_costliest(check, target):
    result = check(Lopsided(), image(size=24), target=target, max_cycles=1, max_flash=1, max_sram=1)
    assert sum(layer.cycles for layer in result.layers) == result.estimates.cycles
    assert max(layer.sram_bytes for layer in result.layers) == result.memory.scratch_bytes
    assert any("torch.tanh" in str(layer.source_line) for layer in result.layers)
    assert "vela.LUT" not in [layer.op for layer in result.layers]

    text = describe_failure(result)
    (wide,) = [layer for layer in result.layers if layer.module == "wide"]
    assert wide.source.startswith("tests/checks/costs/test_layer_costs.py:")
    assert first_layer_named(text, "max_cycles") == (
        f"{wide.cycles:,}  conv2d in wide (Conv2d), {wide.source} (waits for arithmetic) "
        "x = self.wide(x)"
    )
    assert "in head (Linear)" in first_layer_named(text, "max_flash")
    assert f"{result.memory.scratch_bytes:,}  " in first_layer_named(text, "max_sram")


def test_layers_of_all_delegates(check):
    result = check(Split(), image())
    assert {"conv", "head"} <= {layer.module for layer in result.layers if layer.cycles}
    assert sum(layer.cycles for layer in result.layers) == result.estimates.cycles
