"""A file's integers are a rounding of its model's weights, whatever the quantizer's scales."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytest_delegation.checks.same_model.evidence import (
    LayerWeights,
    compare_weights,
    is_a_rounding,
)

SHAPES = st.tuples(st.integers(1, 12), st.integers(1, 12), st.sampled_from([1, 3, 9]))


def rounded(weights, top=127, dims=(1, 2), reach=1.0):
    scale = reach * weights.abs().amax(dims, keepdim=True).clamp(min=1e-9) / top
    return (weights / scale).round().clamp(-top, top).to(torch.int16)


@given(
    SHAPES,
    st.integers(0, 999),
    st.sampled_from([7, 127]),
    st.sampled_from([(1, 2), (0, 1, 2)]),
    st.sampled_from([0.6, 1.0, 50.0]),
    st.sampled_from([0.0, 2.0]),
)
def test_any_scales_and_bits_are_a_rounding(shape, seed, top, dims, reach, equalized):
    torch.manual_seed(seed)
    weights = torch.randn(shape) * (torch.rand(shape) > 0.2)
    factors = (equalized * torch.randn(1, shape[1], 1)).exp()
    assert is_a_rounding(rounded(weights * factors, top, dims, reach), weights)


@pytest.mark.parametrize("shape", [(16, 32, 1), (8, 3, 9), (64, 1, 9)])
def test_a_little_training_is_none(shape):
    weights = torch.randn(shape)
    assert not is_a_rounding(rounded(weights), weights + 0.005 * torch.randn(shape))


def test_one_weight_that_is_a_step_off_is_none():
    weights = torch.randn(16, 32, 1)
    integers = rounded(weights)
    integers[3, weights[3].abs().argsort(0)[16]] += 2
    assert not is_a_rounding(integers, weights)


def test_a_block_is_found_in_its_layer_and_no_other_counts():
    first, second = torch.randn(2, 100, 8, 9)
    trained = second + 0.01 * torch.randn_like(second)
    block = rounded(second)[16:96]

    def stale(blocks, **weights):
        return compare_weights(blocks, [LayerWeights(n, w, w) for n, w in weights.items()]).stale

    assert stale([block], first=first, second=second) is None
    assert stale([block], first=first, second=trained) == "second"
    # Two heads may have begun as one.
    assert stale([block], first=trained, second=second) is None
    assert stale([block.flip(2), block.abs()], first=first.abs(), second=trained) is None


def test_a_quantizer_that_the_check_was_given_may_round_in_its_own_way():
    weights = torch.randn(16, 32, 1)
    learned = rounded(weights + 0.01 * torch.randn_like(weights))
    assert compare_weights([learned], [LayerWeights("fc", weights, learned / 50)]) == (None, True)


def test_a_layer_that_was_replaced_is_missing():
    weights = torch.randn(2, 16, 32, 1)
    layers = [LayerWeights(n, each, each) for n, each in enumerate(weights)]
    assert compare_weights(map(rounded, weights), layers).has_all
    assert compare_weights([rounded(weights[0]), -rounded(weights[1])], layers) == (None, False)
