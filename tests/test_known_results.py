"""Measured facts about upstream on ethos-u55-128. A failure here means that upstream changed."""

import pytest
import torch
from torch import nn

from installed import EXECUTORCH
from mlperf_tiny import ResNet8, initialised
from small_models import DenseBlock, FlattensWithView, KeywordSpotter
from support import LAYOUT_NAMES, describe_failure, only_on, ops
from tiny_models import Accumulates, Branches, Conv, Sorts, image, sixteen_bits

NHWC = ("permute", "repacked", "channels_last")


@only_on((1, 6))
@pytest.mark.parametrize("channels", [1, 3])
def test_pooled_classifier_is_delegated_in_every_layout(check, channels):
    model, x = KeywordSpotter(channels).eval(), torch.rand(1, channels, 49, 10)
    assert {check(model, x, layout=name).status for name in LAYOUT_NAMES} == {"delegated"}


@only_on((1, 1))
@pytest.mark.parametrize(("channels", "falling_back"), [(1, NHWC), (3, NHWC[::2])])
def test_pooled_classifier_depends_on_the_layout(check, channels, falling_back):
    model, x = KeywordSpotter(channels).eval(), torch.rand(1, channels, 49, 10)
    results = {name: check(model, x, layout=name) for name in LAYOUT_NAMES}

    expected = dict.fromkeys(LAYOUT_NAMES, "delegated") | dict.fromkeys(falling_back, "fallback")
    assert {name: r.status for name, r in results.items()} == expected | {"transpose": "error"}
    assert "Vela failed" in results["transpose"].error.message
    for name in falling_back:
        assert results[name].delegates == 2
        assert ops(results[name]) == ["aten.mean.dim", "aten.as_strided_copy.default"]
        text = describe_failure(results[name])
        assert "in pool (AdaptiveAvgPool2d), example_models/small_models.py:" in text
        assert "x = self.pool(x)" in text
        assert "decomposed from adaptive_avg_pool2d" in text
        assert "One or more outputs were not quantized." in text
        assert "ExecuTorch 1.6 delegates this pool in every layout" in text
        assert "x.clone(memory_format=torch.contiguous_format)" in text
        assert (".contiguous() leaves these strides" in text) == (channels == 1)


@only_on((1, 6))
def test_conversion_to_channels_last(check):
    class Converts(Conv):
        def forward(self, x):
            return self.conv(x.to(memory_format=torch.channels_last))

    model, x = Converts(), image()
    assert ops(check(model, x)) == ["dim_order_ops._to_dim_order_copy.default"]
    assert check(model, x, layout="channels_last").status == "delegated"


def test_view_fails_in_eager_mode(check):
    result = check(FlattensWithView().eval(), torch.rand(1, 3, 8, 8), layout="channels_last")
    assert (result.status, result.error.stage, result.layout_is_cause) == ("error", "eager", True)
    text = describe_failure(result)
    assert "The model itself rejects this layout" in text
    assert "reshape" in text
    assert "small_models.py:" in text
    assert ".view(1, -1)" in text


@only_on((1, 6))
def test_resnet_with_wide_pooling(check):
    """example_models has it with adaptive pooling, which is delegated."""
    model = initialised(ResNet8(nn.AvgPool2d(8)), ResNet8.input_shape)
    result = check(model, torch.randn(ResNet8.input_shape))
    assert (result.delegates, ops(result)) == (2, ["aten.avg_pool2d.default"])
    assert "stride <= 3" in result.cpu_ops[0].reason


@only_on((1, 6))
def test_upsampling_needs_a_u85(check):
    model = nn.Sequential(Conv(), nn.Upsample(scale_factor=3), nn.Conv2d(4, 2, 1))
    result = check(model, image())
    assert (result.status, result.delegates) == ("fallback", 2)
    assert ops(result) == ["aten.upsample_nearest2d.vec"]
    assert check(model, image(), target="ethos-u85-128").status == "delegated"


@only_on((1, 6))
def test_cpu_op_at_either_end(check):
    first = check(nn.Sequential(nn.AvgPool2d(8), Conv()), image(size=16))
    last = check(Sorts(), image())
    assert (first.status, first.delegates, ops(first)) == (
        "fallback",
        1,
        ["aten.avg_pool2d.default"],
    )
    assert (last.status, last.delegates, ops(last)) == ("fallback", 1, ["aten.sort.default"])


@only_on((1, 6))
@pytest.mark.parametrize("batch", [2, 4])
def test_pooling_needs_batch_one(check, batch):
    result = check(KeywordSpotter().eval(), torch.rand(batch, 1, 49, 10))
    assert (result.delegates, ops(result)) == (2, ["aten.avg_pool2d.default"])
    assert "with batch 1 the model passes" in describe_failure(result)


def test_identity_has_no_delegate(check):
    result = check(nn.Identity(), image())
    assert (result.status, result.delegates) == ("fallback", 0)
    assert "no delegate" in describe_failure(result)


def test_cpu_ops_inside_branches(check):
    result = check(Branches(), image(), allow={"higher_order.cond": 1})
    assert result.status == "fallback"
    assert {"higher_order.cond", "aten.sin.default", "aten.cos.default"} <= set(ops(result))


@only_on((1, 6))
def test_vela_refuses_a_huge_linear(check):
    result = check(nn.Linear(70000, 2), torch.randn(1, 70000))
    assert (result.status, result.error.stage) == ("error", "lower")
    assert result.error.message.startswith("Vela failed")
    assert len(describe_failure(result)) < 1500


@only_on((1, 1), (1, 5), (1, 6))
@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.essential
def test_relu_before_cat(check, calibrated):
    calibration = torch.rand(8, 3, 6, 8) * 2 - 1 if calibrated else None
    result = check(DenseBlock().eval(), image(), calibration=calibration)
    if EXECUTORCH == (1, 1):
        assert ops(result) == ["aten.convolution.default", "aten.relu.default"]
    else:
        assert result.status == "mismatch"
        assert result.numerics.first_divergence.op == "aten.relu.default"
        for comparison in result.numerics.comparisons:
            assert (comparison.matches, comparison.expected) == (False, "0")
            assert set(comparison.channels_off) <= {3, 4, 5, 6}


@only_on((1, 1))
def test_elu_with_another_alpha(check):
    assert check(nn.Sequential(Conv(), nn.ELU(1.7)), image()).status == "mismatch"


@only_on((1, 6))
def test_relu6_before_cat(check):
    class Dense(nn.Sequential):
        def forward(self, x):
            return torch.cat([x, super().forward(x)], 1)

    found = check(Dense(Conv(), nn.ReLU6()), image()).numerics.first_divergence
    assert (found.op, found.module_class) == ("aten.hardtanh.default", "ReLU6")


@only_on((1, 6))
def test_negating_what_also_goes_into_cat(check):
    class Negates(Conv):
        def forward(self, x):
            return torch.cat([x, self.conv(x) * 8], 1), -x

    assert check(Negates(), image()).numerics.first_divergence.op == "aten.neg.default"


@only_on((1, 1), (1, 6))
def test_conv1d_with_permuted_input(check):
    result = check(nn.Conv1d(4, 4, 3, padding=1), torch.randn(1, 4, 4), layout="permute")
    if EXECUTORCH == (1, 1):
        assert (result.status, result.layout_is_cause) == ("mismatch", True)
    else:
        assert (result.status, result.numerics.max_steps) == ("delegated", 0)


@pytest.mark.parametrize("numerics", ["host", "off"])
def test_lost_buffer_update(check, numerics):
    result = check(Accumulates(), image(), numerics=numerics)
    assert (result.status, result.lost_buffer_updates) == ("mismatch", ("total",))
    assert "lost that update" in describe_failure(result)


def test_all_zero_calibration_warns(check):
    result = check(Conv(), image(), calibration=torch.zeros(2, 3, 6, 8))
    assert result.status == "delegated"
    assert result.numerics.sqnr_db < 3
    assert "Input 0 is 0 throughout calibration" in result.warnings[0]
    assert "far outside the calibration data's 0 to 0" in result.warnings[1]


@only_on((1, 1))
def test_a_fallback_does_not_hide_wrong_numbers(check):
    result = check(nn.Conv1d(3, 6, 4, padding="same"), torch.randn(1, 3, 16), target="xnnpack")
    text = describe_failure(result)
    assert result.status == "fallback"
    assert result.cpu_ops[0].op in text
    assert "elements are off by over" in text


@only_on((1, 1), (1, 6))
def test_sixteen_bit_table_with_a_small_range(check):
    model = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid())
    result = check(model, torch.randn(1, 8), quantizer=sixteen_bits)
    if EXECUTORCH == (1, 1):
        assert result.numerics.first_divergence.op == "aten.sigmoid.default"
    else:
        assert (result.status, result.numerics.layers_compared) == ("delegated", 2)
