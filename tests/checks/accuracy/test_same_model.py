"""`check(model, inputs, program=...)`: a finished program, held against its model."""

import copy
from functools import cache, partial

import pytest
import torch
from executorch.backends.arm import quantizer as arm
from torch import nn

import methods_recipe
import plain_recipe
from installed import EXECUTORCH
from pytest_delegation import DelegationSetupError, load
from pytest_delegation.diagnose.accuracy.quantizer_passes import correct_biases, even_out_channels
from support import describe_failure, only_on, serialized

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
@pytest.mark.essential
def test_older_weights_fail_by_default(check, file_of, example):
    result = check(retrained(1.0), example, program=file_of())
    assert (result.status, result.against_model.known_by) == ("mismatch", None)
    text = describe_failure(result)
    assert text.startswith("The file's fault: Classifier does not match model.pte on ethos-u55-128")
    assert "The likely cause: it was exported from older weights. Export it again." in text
    assert check(Classifier(), example, program=file_of()).passed


@pytest.mark.parametrize("recipe", ["data", "per tensor"])
def test_the_files_weights_show_a_little_training(check, file_of, recipe):
    options = {"program": file_of(recipe), "numerics": "off", "tolerance": 5}
    assert check(Classifier(), X, **options).passed
    model = Classifier()
    model.head.weight.data = retrained(0.005).head.weight.data
    result = check(model, X, **options)
    found = result.against_model
    assert (result.status, found.known_by, found.sqnr_db > 30) == ("mismatch", "weights", True)
    assert "no rounding of those of aten.linear.default in head (Linear)" in describe_failure(
        result
    )


@only_on((1, 6))
def test_cmsis_nns_weights_show_it_too(check, tmp_path):
    layers = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, groups=16), nn.Flatten(), nn.Linear(16, 8)
    model, x = nn.Sequential(*layers).eval(), torch.randn(1, 3, 5, 5)
    options = {"target": "cortex-m55", "layout": "channels_last"}
    assert check(model, x, artifacts=tmp_path, **options).passed
    options["program"] = tmp_path / "model.pte"
    assert check(model, x, **options).passed
    for name in ("0", "1", "3"):
        trained = copy.deepcopy(model)
        trained[int(name)].weight.data *= 1 + 0.02 * torch.randn_like(model[int(name)].weight)
        assert check(trained, x, **options).against_model.stale_layer.module == name


def test_a_file_with_evened_channels_is_no_other_model(check, tmp_path):
    def evened(spec, samples):
        quantizer = arm.EthosUQuantizer(spec).set_global(arm.get_symmetric_quantization_config())
        even_out_channels(quantizer, samples)
        correct_biases(quantizer, samples)
        return quantizer

    assert check(Classifier(), X, calibration=DATA, quantizer=evened, artifacts=tmp_path).passed
    for told in ({}, {"quantizer": evened}):
        assert check(
            Classifier(), X, calibration=DATA, program=tmp_path / "model.pte", **told
        ).passed


def test_a_tolerance_catches_less_with_the_exports_own_data(check, file_of):
    options = {"program": file_of(), "calibration": DATA}
    assert check(Classifier(), X, tolerance=1, **options).passed
    # The file's weights do not show a bias.
    model = Classifier()
    model.head.bias.data[0] += 0.02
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


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.hear, self.recall = nn.Linear(16, 8), nn.Linear(8, 8, bias=False)
        self.register_buffer("h", torch.zeros(1, 8))
        self.eval()

    def reset(self):
        self.h.zero_()

    def forward(self, x):
        h = torch.tanh(self.hear(x) + self.recall(self.h))
        self.h.copy_(h)
        return h * 2

    def with_other_memory(self):
        self.recall.weight.data = self.recall.weight.data.flip(0)
        return self


CONVERSIONS = {
    "quantized_decomposed.quantize_per_tensor": 2,
    "quantized_decomposed.dequantize_per_tensor": 2,
    "aten.full_like": 1,
}


@only_on((1, 6))
@pytest.mark.parametrize("data", [{"calibration": DATA}, {"evaluation": DATA}, {}], ids=list)
def test_weights_that_only_a_buffers_state_reaches(check, data):
    with torch.no_grad():
        program = serialized(plain_recipe.lower(Recurrent(), X, U55, calibration=DATA.split(1)))
    options = {"program": program, "allow": CONVERSIONS, **data}
    assert check(Recurrent(), X, **options).passed
    result = check(Recurrent().with_other_memory(), X, **options)
    assert (result.is_of_another_model, result.against_model.sqnr_db < 15) == (True, True)
    assert result.accuracy.sqnr_db < 15 or not data


@only_on((1, 6))
@pytest.mark.parametrize("data", [{"calibration": {"forward": DATA}}, {}], ids=list)
def test_the_same_with_methods(check, data):
    methods, frames = {"reset": (), "forward": X}, {"forward": [(x,) for x in DATA.split(1)]}
    program = methods_recipe.lower(Recurrent(), methods, U55, calibration=frames)
    options = {"program": program, "methods": methods, "allow": CONVERSIONS, **data}
    assert check(Recurrent(), None, **options).passed
    assert check(Recurrent().with_other_memory(), None, **options).is_of_another_model


@only_on((1, 6))
def test_a_stale_reset_shows_in_the_calls_after_it(check):
    class Primed(Recurrent):
        def reset(self):
            self.h.fill_(0.9)

    methods, frames = {"forward": X, "reset": ()}, {"forward": [(x,) for x in DATA.split(1)]}
    program = methods_recipe.lower(Recurrent(), methods, U55, calibration=frames)
    options = {"program": program, "methods": methods, "allow": CONVERSIONS}
    assert check(Primed(), None, calibration={"forward": DATA}, **options).is_of_another_model


class FedBack(Recurrent):
    def forward(self, x, h):
        return torch.tanh(self.hear(x) + self.recall(h))


def test_weights_that_only_a_fed_back_state_reaches(check, tmp_path):
    example, options = (X, torch.zeros(1, 8)), {"state": {1: 0}}
    assert check(FedBack(), example, calibration=DATA, artifacts=tmp_path, **options).passed
    options["program"] = tmp_path / "model.pte"
    assert check(FedBack(), example, **options).passed
    assert check(FedBack().with_other_memory(), example, **options).is_of_another_model


class Detectors(nn.Module):
    """Each class has a hidden unit of its own, which is silent on all others."""

    def __init__(self, order=range(8)):
        super().__init__()
        self.hidden, self.head = nn.Linear(16, 8), nn.Linear(8, 8, bias=False)
        self.hidden.weight.data, self.head.weight.data = torch.eye(8, 16), torch.eye(8)[list(order)]
        self.hidden.bias.data.fill_(-1)
        self.eval()

    def forward(self, x):
        return self.head(self.hidden(x).relu())


def of_classes(classes):
    return 4 * torch.eye(16)[classes] + 0.3 * torch.randn(len(classes), 16)


@pytest.mark.parametrize(
    "rare", [pytest.param([6, 7] * 5, marks=pytest.mark.slow), [7]], ids=["a twentieth", "one"]
)
def test_two_rare_classes_that_have_changed_places(check, rare):
    calibration = of_classes([*range(8)] * 4).split(1)
    program = serialized(plain_recipe.lower(Detectors(), X, U55, calibration=calibration))
    data = of_classes([n % 6 for n in range(200 - len(rare))] + rare)
    assert check(Detectors(), X, program=program, evaluation=data).passed
    swapped = Detectors([0, 1, 2, 3, 4, 5, 7, 6])
    for order in (torch.arange(200), torch.randperm(200)):
        result = check(swapped, X, program=program, evaluation=data[order], min_sqnr="off")
        found = result.against_model
        assert (result.status, found.samples, found.known_by) == ("mismatch", 200, None)
        names = {f"evaluation sample {n}" for n in range(200) if order[n] >= 200 - len(rare)}
        assert found.worst_samples
        assert set(found.worst_samples) <= names
        assert found.worst_samples[0] in describe_failure(result)


def with_activations(hidden, last, gain=1):
    model = Classifier()
    model.hidden.weight.data *= gain
    # Few values are negative, so a lost ReLU cuts off little.
    model.head.bias.data += 0.3
    return nn.Sequential(model.hidden, hidden, model.head, last).eval()


@pytest.mark.parametrize(
    ("before", "after", "data"),
    [
        ((nn.ReLU(), nn.ReLU()), (nn.ReLU(), nn.Identity()), {"calibration": DATA}),
        ((nn.ReLU6(), nn.Identity(), 6), (nn.ReLU(), nn.Identity(), 6), {"calibration": DATA}),
        ((nn.ReLU6(), nn.Identity(), 6), (nn.ReLU(), nn.Identity(), 6), {"evaluation": DATA}),
        ((nn.ReLU6(), nn.Identity(), 30), (nn.ReLU(), nn.Identity(), 30), {}),
        ((nn.ReLU(), nn.Identity()), (nn.Identity(), nn.Identity()), {}),
    ],
    ids=["last ReLU", "ReLU6", "ReLU6, evaluation", "ReLU6, no data", "hidden ReLU, no data"],
)
def test_an_activation_that_the_model_has_lost_is_no_clipping(check, before, after, data):
    model = with_activations(*before)
    program = serialized(plain_recipe.lower(model, X, U55, calibration=DATA.split(1)))
    assert check(model, X, program=program, **data).passed
    assert check(with_activations(*after), X, program=program, **data).is_of_another_model


@pytest.fixture(scope="module")
def quiet():
    """Real data that is far smaller than a `torch.randn` example, and a file for it."""
    model, data = Classifier(), DATA / 50
    model.hidden.weight.data *= 50
    edge = plain_recipe.lower(model, X, U55, calibration=data[:16].split(1))
    return model, data[16:], serialized(edge)


def test_a_placeholder_example_does_not_set_the_limit(check, quiet):
    model, data, program = quiet
    fresh = check(model, X, program=program, evaluation=data)
    assert (fresh.passed, fresh.warnings, fresh.against_model.least_sqnr_db > 25) == (
        True,
        (),
        True,
    )
    stale = copy.deepcopy(model)
    stale.head.weight.data += 0.2 * stale.head.weight.std() * torch.randn(8, 32)
    assert check(stale, X, program=program, evaluation=data).is_of_another_model
    assert check(stale, X, program=program).is_of_another_model


@pytest.mark.parametrize("example", [X, X / 20_000], ids=["beyond", "a sliver"])
def test_an_example_that_the_files_range_does_not_suit_ruins_nothing(check, quiet, example):
    model, _, program = quiet
    model = copy.deepcopy(model)
    result = check(model, example, program=program)
    assert (result.status, result.accuracy.sqnr_db > 20) == ("delegated", True)
    if example is X:
        assert "taken for a placeholder" in result.warnings[0]
        limited = check(model, X, program=program, min_sqnr=20)
        assert (limited.status, limited.against_model.matches) == ("degraded", True)
        assert "ruined" not in describe_failure(limited)
        assert "give the check real data as evaluation" in describe_failure(limited)


def test_the_users_own_function_tells_exactly(check, file_of):
    options = {
        "program": file_of(),
        "lower": partial(plain_recipe.lower, target=U55, calibration=DATA.split(1)),
    }
    fresh = check(Classifier(), X, **options)
    assert (fresh.passed, fresh.against_model.known_by) == (True, "bytes")
    result = check(retrained(0.002), X, tolerance=5, **options)
    assert (result.status, result.against_model.known_by) == ("mismatch", "weights")
    # A script that made other bytes of the same weights is no reason to fail.
    options["lower"] = partial(options["lower"], extra_flags=["--optimise=Size"])
    other = check(Classifier(), X, **options)
    assert (other.passed, other.against_model.known_by) == (True, None)


def test_a_match_that_only_noise_explains_needs_the_users_word(check):
    class Drowns(Classifier):
        def forward(self, x):
            loud = x[:, :1] * 200
            return self.head(self.hidden(x) + loud - loud)

    model = Drowns()
    program = serialized(plain_recipe.lower(model, X, U55, calibration=(DATA * 1.2).split(1)))
    # The file's weights vouch for it.
    assert check(model, X, program=program, evaluation=DATA).against_model.matches
    model.hidden.weight.data = model.hidden.weight.data.flip(0)
    result = check(model, X, program=program, evaluation=DATA)
    assert (result.status, result.against_model.proves_little) == ("mismatch", True)
    assert "cannot be told from a stale one" in describe_failure(result)
    assert check(model, X, program=program, evaluation=DATA, min_sqnr="off").passed
