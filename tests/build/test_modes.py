"""Training mode and gradient mode: the graph that is checked is the one that ships."""

import pytest
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec
from torch import nn

import plain_recipe
from pytest_delegation import DelegationSetupError
from support import flatc_found, ops
from tiny_models import Conv, image

pytestmark = pytest.mark.plumbing

U55 = "ethos-u55-128"
CALL_EVAL = r"training mode. Call \.eval\(\)"


@pytest.mark.parametrize(
    ("layer", "batch"), [(nn.Dropout(), 1), (nn.BatchNorm1d(4), 1), (nn.BatchNorm1d(4), 2)]
)
def test_training_mode(check, layer, batch):
    with pytest.raises(DelegationSetupError, match=CALL_EVAL):
        check(nn.Sequential(nn.Linear(4, 4), layer), torch.randn(batch, 4))


def test_training_mode_is_judged_from_the_graph(check):
    assert check(Conv().train(), image()).status == "delegated"
    without_statistics = nn.BatchNorm2d(4, track_running_stats=False)
    assert check(nn.Sequential(Conv(), without_statistics).eval(), image()).model == "Sequential"


class RanksInEval(Conv):
    def forward(self, x):
        y = self.conv(x)
        return y if self.training else y.flatten(1).topk(3).values


class ScalesInEval(Conv):
    def forward(self, x):
        return self.conv(x) * (2.0 if self.training else 3.0)


class NeedsLabels(Conv):
    def forward(self, x, labels=None):
        assert labels is not None or not self.training, "no labels"
        return self.conv(x)


class SwapsWeights(Conv):
    def train(self, mode=True):
        nn.init.constant_(self.conv.bias, float(mode))
        return super().train(mode)


@pytest.mark.parametrize(
    ("model", "difference"),
    [
        (
            RanksInEval,
            r"another graph, from aten.flatten.* in RanksInEval, tests/build/test_modes.py",
        ),
        (ScalesInEval, "another graph, from aten.mul"),
        (NeedsLabels, "In training mode it fails in stage eager.*no labels"),
        (SwapsWeights, "other weights"),
    ],
)
def test_a_model_that_differs_in_eval_mode(check, model, difference):
    with pytest.raises(
        DelegationSetupError, match=rf"(?s)^The model is in {CALL_EVAL}.*{difference}"
    ):
        check(model().train(), image())


def test_one_part_in_training_mode_is_named_also_beside_a_converted_part(check):
    converted = plain_recipe.quantize(Conv(), image(), EthosUCompileSpec(U55))
    model = nn.Sequential(nn.Identity().eval(), RanksInEval().train())
    model[1].conv, model.training = converted, False
    with pytest.raises(DelegationSetupError, match=rf"The module model\[1\] is in {CALL_EVAL}"):
        check(model, image())
    assert check(nn.Sequential(converted), image()).status == "delegated"


@pytest.mark.parametrize("layer", [lambda: nn.GRU(4, 2), lambda: nn.LazyLinear(2)])
def test_a_flag_or_a_draw_that_changes_nothing_is_no_difference(check, layer):
    options = {"target": "xnnpack", "quantize": False, "numerics": "off", "strict": False}
    found = [check(layer().train(mode), torch.randn(1, 1, 4), **options) for mode in (True, False)]
    assert found[0].status == found[1].status


class Decorated(Conv):
    @torch.no_grad()
    def forward(self, x):
        return self.conv(x)


class Frozen(Conv):
    def forward(self, x):
        with torch.no_grad():
            return self.conv(x)


class InFloat(Conv):
    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        return self.conv(x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_export_follows_the_callers_gradient_mode(check, tmp_path, mode):
    model, x = Decorated(), image()
    with mode():
        assert check(model, x, artifacts=tmp_path).status == "delegated"
    with torch.no_grad():
        assert (tmp_path / "model.pte").read_bytes() == plain_pte(model, x)


def plain_pte(model, x):
    with flatc_found():
        return plain_recipe.lower(model, x, U55).to_executorch().buffer


@pytest.mark.parametrize(
    ("model", "line", "name"),
    [
        (Decorated, "@torch.no_grad()", "torch.no_grad()"),
        (Frozen, "with torch.no_grad():", "torch.no_grad()"),
        (InFloat, '@torch.autocast("cpu", enabled=False)', "torch.autocast()"),
    ],
)
def test_a_block_that_hides_ops_from_the_quantizer_is_named(check, model, line, name):
    model, x = nn.Sequential(model()).eval(), image()
    for result in (check(model, x), check(model, x)):
        (op,) = result.cpu_ops
        assert (result.status, op.source_line) == ("fallback", line)
        assert f"does not look into {name}" in op.reason


def test_several_blocks_are_listed(check):
    model = nn.Sequential(Decorated(), nn.Conv2d(4, 3, 1), Frozen()).eval()
    for op in (found := check(model, image(), numerics="off").cpu_ops):
        assert (op.source, op.reason.count("tests/build/test_modes.py:")) == (None, 2)
    assert len(found) == 2


def test_no_grad_does_not_fuse_a_transformer(check):
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval()
    with torch.no_grad():
        result = check(
            layer, torch.randn(1, 2, 4), target="xnnpack", quantize=False, numerics="off"
        )
    assert result.delegates
    assert not [op for op in ops(result) if "transformer" in op]
    assert "exported with gradients on instead" in result.warnings[-1]
