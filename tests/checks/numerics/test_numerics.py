"""The limits, and the TOSA reference model as the runner."""

import pytest
import torch
from torch import nn

from pytest_delegation.build.reference import Choice, Expectation, expect
from pytest_delegation.checks.numerics.outputs import compare_output
from pytest_delegation.checks.verdict import with_numerics
from pytest_delegation.core.errors import ToolError
from pytest_delegation.execute.graphs.quantization import Quantization
from records import Findings, MeasuredLayers, Measurement
from support import describe_failure, only_on
from tiny_models import Classifies, Conv, Split, TwoInTwoOut, image, miscompiled

INT8 = Quantization(0.5, 0, -128, 127, torch.int8)
ZEROS = torch.zeros(1, 4, 3)


def compared(expected, actual, tolerance=None):
    output = compare_output(expected, actual, 0, "sample")
    measurement = Measurement("tosa", None, (output,), MeasuredLayers(0))
    findings = Findings(measurements={"forward": measurement})
    return with_numerics(findings, tolerance).numerics.comparisons[0]


@pytest.mark.parametrize(
    ("float_values", "limit", "capped"),
    [(ZEROS, 1, False), (ZEROS + 1.5, 7, False), (ZEROS + 99, 63.75, True), (None, 26.5, False)],
)
def test_default_limit(float_values, limit, capped):
    expected = expect(ZEROS, float_values, INT8, program_is_quantized=True)
    assert (expected.limit_steps, expected.capped) == (limit, capped)


def test_mismatch_is_located():
    actual = ZEROS.clone()
    actual[0, 0, 0], actual[0, 1, 2], actual[0, 3, 1] = 0.5, 1.0, -4.0
    found = compared(expect(ZEROS, ZEROS, INT8, program_is_quantized=True), actual)
    assert (found.matches, found.elements_off, found.max_steps) == (False, 2, 8)
    assert (found.worst_index, found.expected, found.actual) == ((0, 3, 1), "0", "-4")
    assert found.channels_off == (1, 3)


def test_nan_and_wrong_shapes_never_match():
    expected = Expectation(ZEROS, 1.0, 1.0)
    assert not compared(expected, ZEROS * torch.nan, tolerance=1000).matches
    with pytest.raises(ToolError, match="has shape"):
        compared(expected, ZEROS[0])


def test_float_program_is_held_to_a_ten_thousandth():
    values = torch.tensor([100.0, 1.0])
    expected = expect(values, None, None, program_is_quantized=False)
    assert compared(expected, values + 0.005).matches
    assert not compared(expected, values + 0.02).matches


def test_integers_may_differ_twice_as_often_as_quantization_makes_them():
    values = torch.zeros(20, dtype=torch.int64)

    def changed(count):
        return (torch.arange(20) < count).long()

    expected = expect(values, changed(1), None, program_is_quantized=True)
    assert [compared(expected, changed(n)).matches for n in (2, 3)] == [True, False]
    assert not compared(expected, changed(1), tolerance=0).matches


@pytest.mark.parametrize(("chosen", "matches"), [(0, True), (1, True), (2, False), (7, False)])
def test_argmax_may_break_a_near_tie(chosen, matches):
    scores = torch.tensor([[9.0, 8.0, 1.0]])
    expected = Expectation(torch.tensor([0]), 1.0, 2.0, choice=Choice(scores, 1))
    assert compared(expected, torch.tensor([chosen])).matches == matches


@only_on((1, 6))
@pytest.mark.parametrize("layout", ["channels_last", "transpose"])
def test_several_inputs_and_outputs_in_any_dim_order(check, layout):
    result = check(TwoInTwoOut(), (image(), image(channels=4)), layout=layout)
    assert result.status == "delegated"
    assert [c.output for c in result.numerics.comparisons] == [0, 1]
    assert result.numerics.max_steps <= 1
    order = (0, 2, 3, 1) if layout == "channels_last" else (0, 1, 3, 2)
    assert [tensor.dim_order for tensor in result.program_inputs] == [order, order]


@pytest.mark.parametrize("layout", ["given", "channels_last"])
def test_allowed_cpu_op_between_delegates(check, layout):
    result = check(Split(), image(), layout=layout, allow={"aten.cumprod": 1})
    assert (result.status, result.delegates, result.numerics.runner) == ("delegated", 2, "tosa")
    assert result.numerics.sqnr_db > 20
    assert result.numerics.layers_compared == result.numerics.layers_total >= 3
    assert result.warnings == ()


def test_argmax_output(check):
    result = check(
        Classifies(),
        image(),
        allow={"aten.argmax": 1, "aten._to_copy": 1, "dim_order_ops._to_dim_order_copy": 1},
    )
    assert (result.status, result.numerics.comparisons[0].elements) == ("delegated", 48)


def test_mismatch_text_tolerance_and_off(check):
    model, x = miscompiled()
    result = check(model, x)
    text = describe_failure(result)
    assert result.status == "mismatch"
    for part in ("output 0", "elements are off", "worst at index", "channels affected", "layout"):
        assert part in text
    assert check(model, x, tolerance=300).status == "delegated"
    assert check(model, x, numerics="off").numerics is None


def test_constant_output_warns(check):
    model = nn.Linear(4, 4)
    nn.init.zeros_(model.weight)
    assert "is constant" in " ".join(check(model, torch.randn(1, 4)).warnings)


def test_capped_limit_warns(check):
    model = nn.Sequential(Conv(), nn.Conv2d(4, 4, 1))
    # Every value is within the calibrated range, and together they saturate the layers.
    calibration = torch.zeros(1, 3, 6, 8)
    calibration[0, 0, 0, 0], calibration[0, 0, 5, 7] = 50, -50
    nn.init.ones_(model[0].conv.weight)
    result = check(model, torch.full((1, 3, 6, 8), 50.0), calibration=calibration, target="xnnpack")
    assert result.numerics.layers_compared == 0
    assert "limit was capped" in " ".join(result.warnings)
    assert result.numerics.comparisons[0].limit_steps == 63.75


def test_calibration_does_not_advance_a_stateful_model(check):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(8, 8)
            self.register_buffer("state", torch.zeros(1, 8))

        def forward(self, x):
            y = torch.tanh(self.linear(x) + self.state)
            self.state.copy_(y)
            return y

    result = check(Recurrent(), torch.randn(1, 8))
    assert result.numerics.matches
    assert result.numerics.sqnr_db > 30


def test_a_factor_that_the_quantizer_folds_leaves_the_float_model_alone(check):
    class Doubles(Conv):
        def forward(self, x):
            return self.conv(x) * 2.0

    found = check(Doubles(), image()).numerics
    assert found.sqnr_db > 30
    assert found.limit_steps < 10
