"""The marker alone, on a test that does not know about it."""

import pytest
import torch
from torch import nn

from pytest_delegation import DelegationSetupError
from pytest_delegation.plugin.model_capture import ModelCapture
from tiny_models import Conv, image


class Predicts(Conv):
    def __init__(self):
        super().__init__()
        self.features = self.conv(image()).numel()

    def predict(self, x):
        return self.conv(x)

    def predict_through_forward(self, x):
        return self(x)


def captured(body):
    capture = ModelCapture()
    with capture.recording():
        body()
    return capture.model_call()


def test_first_good_call_is_copied_with_its_strides_and_keywords():
    model = nn.Sequential(nn.ReLU(inplace=True), Conv())
    x = image(size=8)[..., ::2]
    before = x.clone()

    def body():
        with pytest.raises(RuntimeError):
            model(torch.ones(2))
        nn.MSELoss()(model(input=x), model(image(size=8)[..., ::2]))

    seen, args, kwargs = captured(body)
    assert (seen, args) == (model, ())
    assert torch.equal(kwargs["input"], before)
    assert kwargs["input"].stride() == x.stride()


@pytest.mark.parametrize("method", ["forward", "predict"])
def test_a_layer_is_not_taken_for_its_model(method):
    net = Predicts()
    with pytest.raises(DelegationSetupError, match=rf"(?s)Predicts.{method}.*check\(net, "):
        captured(lambda: getattr(net, method)(image()))


def test_constructors_helpers_and_own_methods_do_not_hide_the_model():
    def helper(model):
        return model.predict_through_forward(image())

    assert isinstance(captured(lambda: helper(Predicts()))[0], Predicts)


@pytest.mark.real
def test_a_compiled_model_is_the_model():
    model = Conv()
    compiled = torch.compile(model, backend="eager")
    assert captured(lambda: (compiled(image()), model(image())))[0] is model


def test_the_line_to_write_names_no_variable_of_pytests():
    capture = ModelCapture()
    with capture.recording():
        assert nn.ReLU()(image()).shape == nn.Tanh()(image()).shape
    with pytest.raises(DelegationSetupError, match=r"check\(model, "):
        capture.model_call()


def test_several_models_are_refused():
    first, second = Conv(), nn.ReLU()
    with pytest.raises(DelegationSetupError, match=r"(?s)Conv, ReLU.*check\(first.*check\(second"):
        captured(lambda: second(first(image())))


@pytest.mark.real
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        lambda model: torch.export.export(model, (image(),), strict=True).graph,
        lambda model: torch.export.export(model, (image(),), strict=False).graph,
        lambda model: torch.fx.symbolic_trace(model).graph,
    ],
    ids=["strict", "non-strict", "fx"],
)
def test_tracing_is_ignored_and_undisturbed(trace):
    other, model, graphs = nn.Sequential(Conv(), nn.ReLU()), Conv(), []
    unpatched = nn.Module._call_impl
    seen, _, _ = captured(lambda: (graphs.append(trace(other)), model(image())))
    assert seen is model
    assert str(graphs[0]) == str(trace(other))
    assert nn.Module._call_impl is unpatched


@pytest.mark.real
def test_existing_tests_are_checked(run):
    done = run(
        """
        pytestmark = once
        def test_good():
            with torch.inference_mode():
                assert Conv()(image()).shape == (1, 4, 6, 8)
        def test_bad(): Sorts()(image())
        def test_broken(): assert Conv()(image()).shape == ()
        def test_late_fixture(request):
            request.getfixturevalue("delegation").check(Conv(), image())
        """,
        "--delegation-report",
    )
    assert [(case["status"], case["outcome"]) for case in done.cases] == [
        ("delegated", "passed"),
        ("fallback", "failed"),
        ("not_checked", "failed"),
        ("delegated", "passed"),
    ]
    assert "Conv (1, 3, 6, 8)" in done.output
