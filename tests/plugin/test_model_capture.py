"""The marker alone, on a test that does not know about it."""

import logging
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch import nn

from pytest_delegation import DelegationSetupError
from pytest_delegation.plugin.capture import ModelCapture
from tiny_models import Conv, Sorts, image

pytestmark = pytest.mark.plumbing


class Predicts(Conv):
    def __init__(self):
        super().__init__()
        self.features = self.conv(image()).numel()

    def predict(self, x):
        return self.conv(x)

    def predict_through_forward(self, x):
        return self(x)


def capture_of(body):
    capture = ModelCapture()
    with capture.recording():
        body()
    return capture


def captured(body):
    with capture_of(body).found() as (model, inputs, _):
        return model, *inputs.arguments()


def warnings_of(body):
    with capture_of(body).found() as (_, _, warnings):
        return " ".join(each.text for each in warnings)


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
    with pytest.raises(DelegationSetupError, match=r"check\(model, "), capture.found():
        pass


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
    unpatched = nn.Module.__call__
    seen, _, _ = captured(lambda: (graphs.append(trace(other)), model(image())))
    assert seen is model
    assert str(graphs[0]) == str(trace(other))
    assert nn.Module.__call__ is unpatched


class Leaf(nn.Module):
    def forward(self, x):
        return x.sort().values


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


@pytest.mark.real
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize(
    "hide",
    [
        lambda: compiled_in_place(Sorts()),
        lambda: torch.compile(lambda x, model=Sorts(): model(x), backend="eager"),  # noqa: B008
        lambda: Leaf().forward,
        lambda: nn.Linear(8, 2).forward,
    ],
    ids=["model.compile", "compiled function", "forward", "forward of a layer"],
)
def test_the_last_step_is_not_taken_for_the_model(hide, mode):
    hidden = hide()
    with mode(), pytest.raises(DelegationSetupError, match="say what to check"):
        captured(lambda: nn.Sigmoid()(hidden(image())))


@pytest.mark.real
def test_compiling_beside_the_model_is_no_error():
    model = compiled_in_place(Conv())
    assert warnings_of(lambda: model(image())) == ""
    plain = Conv()
    compiled = torch.compile(lambda x: plain(x), backend="eager", fullgraph=True)
    assert "the compiled function <lambda>" in warnings_of(
        lambda: (compiled(image()), plain(image()))
    )


FIXTURES = """
    pytestmark = once
    @pytest.fixture(scope="module")
    def shared():
        with torch.no_grad(): return Sorts()(image())
    @pytest.fixture
    def logits(): return Sorts().forward(image()).detach() * 2
    @pytest.fixture
    def prepared(): return nn.Tanh()(image())
    @pytest.fixture
    def warmed_up():
        model = Conv()
        return model, model(image())
    AT_IMPORT = Sorts()(image())
"""


def test_what_a_fixture_ran_is_not_passed_over(run):
    done = run(f"""{FIXTURES}
    @marked(enabled=False)
    def test_unmarked_comes_first(shared): pass
    def test_shared(shared): nn.Sigmoid()(shared + 1)
    def test_own(logits): nn.Sigmoid()(logits)
    def test_import(): nn.Sigmoid()(AT_IMPORT)
    class TestXunit:
        def setup_method(self): self.logits = Sorts()(image()).detach()
        def test_a(self): nn.Sigmoid()(self.logits)
    """)
    done.result.assert_outcomes(passed=1, failed=4)
    assert all("only Sigmoid, which has no weights" in case["message"] for case in done.cases)
    assert "Sorts in the fixture shared" in done.case("test_shared")["message"]


def test_a_model_with_weights_is_checked_whatever_fixtures_ran(run):
    done = run(f"""{FIXTURES}
    def test_head(shared): Conv()(shared[:, :3])
    def test_prepared(prepared, shared): Conv()(prepared)
    def test_warmed_up(warmed_up): warmed_up[0](warmed_up[1][:, :3])
    """)
    done.result.assert_outcomes(passed=3)
    head, *others = (case["warnings"] for case in done.cases)
    assert "Its input comes from Sorts in the fixture shared" in head[0]
    assert others == [[], []]


def test_a_layer_without_weights_can_be_tested_against_a_fixtures_reference(run):
    done = run(f"""{FIXTURES}
    class Conv(nn.Tanh): "Named so for its ready findings."
    def test_reference(prepared): assert Conv()(image()).shape == prepared.shape
    def test_last_step(prepared): Conv()(prepared)
    """)
    assert [case["outcome"] for case in done.cases] == ["passed", "failed"]


RANKED = False
LOG = logging.getLogger(__name__)


class Ranks(Conv):
    on_class = False

    def __init__(self):
        super().__init__()
        self.ranked, self.calls = False, 0
        self.config = SimpleNamespace(head={"ranked": False})
        self.head, self.decoder = nn.Identity(), Sorts()

    def forward(self, x, ranked=False):
        LOG.debug("called")
        self.calls += 1
        y = self.head(self.conv(x))
        flags = [ranked, self.ranked, self.on_class, self.config.head["ranked"], RANKED]
        return y.sort().values if any(flags) else y

    def decode(self, x):
        return self.decoder(x)

    def features(self, x):
        return self.conv(x)

    def labels(self, y):
        return y.argmax(1)

    def predict(self, x):
        return self(x).argmax(1)

    def set_bias(self, bias):
        self.conv.bias.data = bias


def test_a_method_that_runs_other_layers_is_refused():
    model = Ranks()
    with pytest.raises(
        DelegationSetupError, match=r"Ranks.decode\(\), which runs the layer decoder"
    ):
        captured(lambda: (model(image()), model.decode(image())))


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (lambda model: model(image(), ranked=True), "Ranks(x=float32[1, 3, 6, 8], ranked=True)"),
        (lambda model: model(image(batch=2)), "Ranks(x=float32[2, 3, 6, 8])"),
        (lambda model: model.features(image()), "Ranks.features()"),
        (lambda model: model.labels(image()), "Ranks.labels()"),
        (lambda model: model.forward(image(), True), "Ranks.forward()"),
        (lambda model: model(x=image(), ranked=False), None),
        (lambda model: model.predict(image()), None),
        (lambda model: model.set_bias(torch.ones(4)), None),
        (lambda model: (model.train(), model.load_state_dict(model.state_dict())), None),
        (lambda model: (logging.getLogger("new"), LOG.info("between"), model(image())), None),
    ],
)
def test_other_calls_are_named_in_a_warning(other, named):
    model = Ranks()
    expected = f"Only Ranks(x=float32[1, 3, 6, 8]) was checked. The test also called {named}."
    found = warnings_of(lambda: (model(image()), other(model)))
    assert found.startswith(expected) if named else found == ""


@pytest.mark.parametrize(
    "change",
    [
        lambda model: patch.object(model, "ranked", True),
        lambda model: patch.object(model, "on_class", True),
        lambda model: patch.object(Ranks, "on_class", True),
        lambda model: patch.dict(model.config.head, ranked=True),
        lambda model: patch.dict(globals(), RANKED=True),
        lambda model: patch.dict(model._modules, head=Leaf()),
        lambda model: patch.object(model.head, "forward", lambda x: x.sort().values),
    ],
    ids=["attribute", "shadow", "class", "config", "global", "layer", "method"],
)
def test_the_model_is_checked_as_it_was_called(change):
    model, x = Ranks(), image()
    usual = model(x)

    def body():
        with change(model):
            model(x)

    with capture_of(body).found() as (found, _, warnings):
        assert torch.equal(found(x), usual.sort().values)
    assert torch.equal(model(x), usual)
    assert warnings == []


def test_after_a_change_between_calls_the_later_model_is_checked():
    model = Ranks()

    def body():
        model(image())
        model.ranked = True
        model(image())

    with capture_of(body).found() as (found, _, warnings):
        assert found.ranked
    assert "also called Ranks with an earlier value of ranked" in warnings[0].text


def test_spies_and_hooks_are_not_brought_back_but_the_modes_are():
    model = Conv()

    def body():
        spy = patch.object(model.conv, "forward", wraps=model.conv.forward)
        with spy, model.register_forward_hook(print), torch.no_grad():
            model(image())
        model.train()

    with capture_of(body).found():
        assert ("forward" in vars(model.conv), model._forward_hooks) == (False, {})
        assert (model.training, torch.is_grad_enabled()) == (False, False)
    assert (model.training, torch.is_grad_enabled()) == (True, True)


def test_a_profiler_is_left_at_work():
    def profiler(*event):
        pass

    sys.setprofile(profiler)
    try:
        captured(lambda: Conv()(image()))
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)


@pytest.mark.real
@pytest.mark.plumbing
@pytest.mark.essential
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
        def test_patched(monkeypatch):
            model = Conv()
            with monkeypatch.context() as patch:
                patch.setattr(Conv, "forward", Sorts.forward)
                model(image())
        """,
        "--delegation-report",
    )
    assert [(case["status"], case["outcome"]) for case in done.cases] == [
        ("delegated", "passed"),
        ("fallback", "failed"),
        ("not_checked", "failed"),
        ("delegated", "passed"),
        ("fallback", "failed"),
    ]
    assert "Conv (1, 3, 6, 8)" in run(None, "--delegation-report", "-v").output
