"""`check(model, inputs, program=...)`: a finished program, held against its model."""

import copy
from functools import cache

import pytest
import torch
from executorch.backends.arm import quantizer as arm
from torch import nn

import plain_recipe
from installed import EXECUTORCH
from pytest_delegation import DelegationSetupError, load
from support import describe_failure, serialized

pytestmark = [pytest.mark.real, pytest.mark.plumbing]

U55 = "ethos-u55-128"


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.head = nn.Linear(16, 32), nn.Linear(32, 8)
        self.eval()

    def forward(self, x):
        return self.head(self.hidden(x).relu())


DATA = torch.randn(32, 16, generator=torch.Generator().manual_seed(1))
X = DATA[:1].clone()


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    @cache
    def file_of(recipe="data"):
        recipes = {
            "data": {"calibration": DATA.split(1)},
            "integers": {"quantized_io": True},
            "a quiet sample": {"calibration": [DATA[:1] / 1.5]},
            "per tensor": {"config": arm.get_symmetric_quantization_config(is_per_channel=False)},
            "16 bits": {"config": arm.get_symmetric_a16w8_quantization_config()},
        }
        edge = plain_recipe.lower(Classifier(), X, U55, **recipes[recipe])
        file = tmp_path_factory.mktemp("file") / "model.pte"
        file.write_bytes(serialized(edge).buffer)
        return file

    return file_of


def retrained(share):
    model = Classifier()
    for weight in (model.hidden.weight.data, model.head.weight.data):
        weight += share * weight.std() * torch.randn_like(weight)
    return model


@pytest.mark.parametrize("recipe", ["data", "integers", "a quiet sample", "16 bits"])
def test_a_fresh_file_passes(check, file_of, recipe):
    if recipe == "16 bits" and EXECUTORCH < (1, 2):
        pytest.skip("this release cannot lower it in 16 bits")
    result = check(Classifier(), X, program=file_of(recipe))
    assert (result.status, result.against_model.matches) == ("delegated", True)
    assert (result.estimates, result.memory.pte_bytes) == (None, file_of(recipe).stat().st_size)


@pytest.mark.plumbing
def test_one_scale_for_all_channels_is_no_other_model(check, tmp_path):
    model = Classifier()
    # One loud channel, which nothing reads, leaves the others few steps.
    model.hidden.weight.data[0] = 20
    model.hidden.bias.data[0] = -1000
    config = arm.get_symmetric_quantization_config(is_per_channel=False)
    result = check(model, X, program=plain_recipe.lower(model, X, U55, config=config))
    found = result.against_model
    assert (found.matches, result.accuracy.sqnr_db < found.least_sqnr_db) == (True, True)


@pytest.mark.parametrize("example", [X, torch.zeros(1, 16)], ids=["data", "zeros"])
def test_older_weights_fail_by_default(check, file_of, example):
    result = check(retrained(0.2), example, program=file_of())
    assert (result.status, result.against_model.matches) == ("mismatch", False)
    text = describe_failure(result)
    assert text.startswith("Classifier does not match model.pte on ethos-u55-128")
    assert "The likely cause: it was exported from older weights. Export it again." in text
    assert check(Classifier(), example, program=file_of()).passed


def test_a_tolerance_catches_less_with_the_exports_own_data(check, file_of):
    options = {"program": file_of(), "calibration": DATA}
    assert check(Classifier(), X, tolerance=1, **options).passed
    model = retrained(0.01)
    assert check(model, X, **options).passed
    result = check(model, X, tolerance=1, **options)
    assert (result.status, result.reused) == ("mismatch", True)
    assert "from the model quantized anew (tolerance: 1)" in describe_failure(result)


def test_accuracy_is_that_of_the_file(check, file_of):
    file, model = file_of("a quiet sample"), Classifier()
    program = load(file)
    outputs, exact = torch.cat([program(row) for row in DATA.split(1)]), model(DATA).detach()

    def metric(module):
        return -(module(DATA) - exact).abs().mean()

    result = check(
        model, X, program=file, calibration=DATA, evaluation=DATA, metric=metric, min_sqnr=25
    )
    rows = 10 * (exact.square().sum(1) / (outputs - exact).square().sum(1)).log10()
    accuracy = result.accuracy
    assert (result.status, result.against_model.fresh_sqnr_db > 30) == ("degraded", True)
    assert accuracy.sqnr_db == pytest.approx(rows.median().item(), abs=0.06)
    assert accuracy.agreement == (outputs.argmax(1) == exact.argmax(1)).float().mean()
    assert accuracy.metric_quantized == pytest.approx(-(outputs - exact).abs().mean().item())
    assert "These figures are those of model.pte itself." in describe_failure(result)


@pytest.mark.plumbing
def test_one_score_that_agrees_on_the_example_by_chance(check):
    model = nn.Linear(16, 1).eval()
    program = serialized(plain_recipe.lower(model, X, U55, calibration=DATA.split(1)))
    assert check(model, X, program=program).passed
    change = torch.randn(1, 16)
    model.weight.data += 0.1 * (change - X * (change @ X.T) / (X @ X.T))
    assert check(model, X, program=program).is_of_another_model


@pytest.mark.plumbing
@pytest.mark.parametrize("ending", [nn.Softmax(-1), nn.LogSoftmax(-1)], ids=["plain", "log"])
def test_a_softmax_that_was_calibrated_on_one_other_sample(check, ending):
    """Arm's compiler does that with a file whose `ModelInputs` are random."""
    model = nn.Sequential(nn.Linear(16, 5, bias=False), ending).eval()
    # The quieter input stays within every range but that of the sum.
    other, x = X, X / 2
    program = serialized(plain_recipe.lower(model, other, U55))
    result = check(model, x, program=program, min_sqnr="off")
    assert result.passed, result.against_model
    assert result.accuracy.sqnr_db < result.against_model.least_sqnr_db
    model[0].weight.data = model[0].weight.flip(0)
    assert check(model, x, program=program).is_of_another_model


class Picks(Classifier):
    def forward(self, x):
        return super().forward(x).argmax(1)


@pytest.mark.plumbing
def test_a_class_number_in_reverse_order(check):
    program = serialized(plain_recipe.lower(Picks(), X, U55))
    options = {
        "program": program,
        "allow": {"aten.argmax": 1, "dim_order_ops._to_dim_order_copy": 1},
    }
    assert check(Picks(), X, **options).passed
    model = Picks()
    model.head.weight.data, model.head.bias.data = (
        model.head.weight.flip(0),
        model.head.bias.flip(0),
    )
    assert check(model, X, **options).is_of_another_model


@pytest.mark.plumbing
def test_a_model_that_is_quantized_already(check, file_of):
    from executorch.backends.arm.ethosu import EthosUCompileSpec

    def converted(model):
        return plain_recipe.quantize(model, X, EthosUCompileSpec(U55), DATA.split(1))

    assert check(converted(Classifier()), X, program=file_of()).passed
    assert check(converted(retrained(0.2)), X, program=file_of()).is_of_another_model


@pytest.mark.plumbing
def test_other_inputs_or_outputs(check, file_of):
    model = Classifier()
    model.head = nn.Linear(32, 9)
    result = check(model, X, program=file_of())
    assert "Its output 0 is float32 of shape (1, 8), and the model's is" in describe_failure(result)
    result = check(Classifier(), DATA[:2], program=file_of())
    assert result.status == "mismatch"
    assert "(1, 16), and got float32 of shape (2, 16)" in result.against_model.problem


def test_scales_that_the_file_does_not_record(check):
    edge = plain_recipe.lower(Classifier(), X, U55, quantized_io=True)
    recorded, edge._config_methods = copy.copy(edge._config_methods), None
    with pytest.raises(DelegationSetupError, match=r"(?s)Input 0 of .*QuantizeInputs.*input0_zp"):
        check(Classifier(), X, program=edge)
    # These are all that the error asks for.
    edge._config_methods = {k: v for k, v in recorded.items() if k.endswith(("_scale", "_zp"))}
    assert check(Classifier(), X, program=edge).passed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_ms": 1}, "max_ms cannot be checked on a finished program"),
        ({"transform_passes": []}, "transform_passes would go unused"),
        ({}, r"Cannot read the \.pte file gone\.pte"),
    ],
)
def test_misuse(check, arguments, message):
    with pytest.raises(DelegationSetupError, match=message):
        check(Classifier(), X, program="gone.pte", **arguments)


@pytest.mark.plumbing
def test_all_layouts_share_one_check(run, file_of):
    done = run(
        f"""
        from accuracy.test_same_model import Classifier, X
        @marked("ethos-u55-128", layouts=["given", "transpose", "step_slice"])
        def test_file(delegation): delegation.check(Classifier(), X, program={str(file_of())!r})
        """
    )
    done.result.assert_outcomes(passed=3)
    assert [case["reused"] for case in done.cases] == [False, True, True]
    assert done.cases[0]["against_model"]["program"] == "model.pte"
