"""Every layer of the lowered program against the quantized model."""

import numpy as np
import pytest
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import plain_recipe
from pytest_delegation.checks.numerics.walk import Activation, matches, nearest
from small_models import DenseBlock
from support import describe_failure, only_on
from tiny_models import Miscompiled, Nicked, image, miscompiled, nicked, sixteen_bits

ARGMAX = {"aten.argmax": 1, "aten._to_copy": 1, "dim_order_ops._to_dim_order_copy": 1}


class DenseClassifier(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.dense = DenseBlock()
        self.linear = nn.Linear(7, 4)
        self.head = head

    def forward(self, x):
        return self.head(self.linear(self.dense(x).mean((2, 3))))


@given(st.lists(st.integers(1, 5), min_size=1, max_size=5), st.randoms(use_true_random=False))
def test_a_tensor_is_found_in_any_dim_order(shape, draw):
    expected = np.random.default_rng(0).integers(-100, 100, shape, dtype=np.int8)
    stored = expected.transpose(draw.sample(range(len(shape)), len(shape))).copy() + np.int8(1)
    for form in (stored, stored.reshape(1, -1)):
        activations = [Activation([form])]
        assert any((m.values == expected + 1).all() for m in matches(expected, activations, 1))
        assert matches(expected, activations, 0) == []


def test_the_same_values_in_other_places_are_no_match():
    expected = np.arange(24, dtype=np.int8).reshape(2, 3, 4) * np.int8(5)
    activations = [Activation([expected[::-1].copy()])]
    assert matches(expected, activations, 1) == []
    assert nearest(expected, activations).mean_steps > 1
    assert nearest(expected.astype(np.int16), activations) is None


@pytest.mark.essential
def test_a_fault_that_the_output_hides_is_named(check):
    model, x = nicked()
    result = check(model, x, calibration=image(batch=20))
    found, layer = result.numerics, result.numerics.first_divergence
    assert (result.status, len(found.comparisons)) == ("mismatch", 8)
    assert all(comparison.matches for comparison in found.comparisons)
    assert (layer.op, layer.module, layer.module_class) == (
        "aten.conv2d.default",
        "nicked",
        "Conv2d",
    )
    assert (layer.layers_before, layer.limit_steps, len(layer.channels_off)) == (1, 1, 1)
    text = describe_failure(result)
    assert (
        "It first goes wrong at aten.conv2d.default in nicked (Conv2d), tests/tiny_models" in text
    )
    assert "x = self.nicked(x).relu()" in text

    # The worst sample is the one quoted, so a tolerance of that much is enough.
    calibration = image(batch=20)
    worst = check(model, x, calibration=calibration, tolerance=2).numerics.first_divergence
    assert worst.limit_steps == 2
    tolerated = check(model, x, calibration=calibration, tolerance=worst.max_steps)
    assert (tolerated.status, tolerated.numerics.layers_compared) == ("delegated", 3)


def test_a_layer_of_garbage_is_named_behind_an_argmax(check):
    class Picks(Miscompiled):
        def forward(self, x):
            return self.miscompiled(x).tanh().mean((2, 3)).argmax(1)

    found = check(Picks(), miscompiled()[1], allow=ARGMAX).numerics.first_divergence
    assert (found.op, found.module) == ("aten.conv2d.default", "miscompiled")


def test_sixteen_bit_activations(check):
    found = check(*nicked(), quantizer=sixteen_bits).numerics.first_divergence
    assert (found.module, found.layers_before, found.limit_steps) == ("nicked", 1, 4)


def test_the_leeway_of_a_coarse_table_ends_at_the_next_layer_that_agrees(check):
    class BehindNorms(Nicked):
        def forward(self, x):
            for _ in range(2):
                x = nn.functional.layer_norm(x * 0.1, x.shape[-1:])
            return super().forward(x)

    result = check(BehindNorms(), nicked()[1], quantizer=sixteen_bits, min_sqnr="off")
    found = result.numerics.first_divergence
    assert (found.module, found.limit_steps) == ("nicked", 4)


def test_a_fault_in_the_second_delegate(check):
    class TwoParts(Nicked):
        def forward(self, x):
            return self.head(self.nicked(self.stem(x).sort().values))

    result = check(TwoParts(), nicked()[1], allow={"aten.sort": 1}, quantized_io=True)
    assert (result.status, result.delegates) == ("mismatch", 2)
    assert result.numerics.first_divergence.module == "nicked"


def test_layers_that_lowering_merges_or_fuses_raise_no_alarm(check):
    class Fusable(nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = nn.Sequential(nn.LayerNorm(6), nn.LayerNorm(6))

        def forward(self, x):
            y = self.norms(x).clamp(-1, 2).clamp(max=1.5)
            return (y * 0.5 + x) * 3.0 - x

    result = check(Fusable(), torch.randn(1, 5, 6), calibration=torch.randn(4, 5, 6))
    assert result.status == "delegated"
    assert result.numerics.layers_compared > result.numerics.layers_total * 3 / 4


# With these seeds, a wide leeway lets a merged or fused layer match the tensor of another layer.
@pytest.mark.parametrize("seed", [4, 14])
def test_a_match_that_is_only_a_guess_raises_no_alarm(check, seed):
    class Norms(nn.ModuleList):
        def forward(self, x):
            for norm in self:
                x = norm(x.clamp(-2, 2).clamp(max=1.5) * 0.7 + x * 0.2)
            return x

    torch.manual_seed(seed)
    x, model = torch.randn(8, 3, 128), Norms(nn.LayerNorm(128) for _ in range(3))
    assert check(model, x[:1], calibration=x, target="ethos-u85-256").status == "delegated"


@only_on((1, 5), (1, 6))
@pytest.mark.parametrize("converted", [False, True])
def test_lost_relu_behind_a_classifier(check, converted):
    x, calibration = image(), image(batch=16)
    if converted:
        model, spec = DenseClassifier(nn.Softmax(1)), EthosUCompileSpec("ethos-u55-128")
        result = check(plain_recipe.quantize(model.eval(), x, spec, calibration.split(1)), x)
    else:
        model = DenseClassifier(lambda scores: scores.argmax(1))
        result = check(model, x, calibration=calibration, allow=ARGMAX)
    layer = result.numerics.first_divergence
    assert (result.status, layer.op, layer.module) == ("mismatch", "aten.relu.default", "dense")
    assert "torch.relu(self.conv(x))" in layer.source_line
