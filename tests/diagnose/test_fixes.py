"""What is tried for a failure, when, and what is said of it."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import plain_recipe
from installed import EXECUTORCH
from pasting import load, pasted
from pytest_delegation import diagnose
from pytest_delegation import run as run_case
from pytest_delegation.diagnose.rewrites.registry import Rewrite
from support import describe_failure
from tiny_models import Conv, Sorts, image

pytestmark = pytest.mark.plumbing

UNET = """\
import torch
import torch.nn.functional as F
from torch import nn

class Up(nn.Module):
    def forward(self, x):
        return F.interpolate(x, scale_factor=2, mode="bilinear")

class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.AvgPool2d(4), nn.Conv2d(3, 4, 3, padding=1))
        self.up = nn.Sequential(Up(), Up(), nn.Conv2d(4, 4, 3, padding=1))
        self.head = nn.Conv2d(7, 2, 1)

    def forward(self, x):
        y = self.up(self.down(x))
        return self.head(torch.cat([x, torch.relu(y)], 1))

torch.manual_seed(0)
model = UNet().eval()
"""


class Squares(Conv):
    def forward(self, x):
        return self.conv(x).square()


class SquaresAndSorts(Conv):
    def forward(self, x):
        return self.conv(x).square().sort().values


@pytest.fixture
def lowered(monkeypatch):
    """The targets of all cases and variants that were judged."""
    targets, judge_case = [], run_case.judge_case

    def counted(findings, model, case):
        targets.append(case.target.id)
        return judge_case(findings, model, case)

    monkeypatch.setattr(run_case, "judge_case", counted)
    return targets


@pytest.fixture
def no_settings(monkeypatch):
    monkeypatch.setattr("pytest_delegation.diagnose.settings._options", lambda failed: [])
    monkeypatch.setattr("pytest_delegation.diagnose.STRATEGIES", diagnose.STRATEGIES[:-1])


def helpful(result):
    return [fix for fix in result.fixes if fix.helps]


@pytest.mark.skipif(EXECUTORCH < (1, 6), reason="older releases need other fixes")
@pytest.mark.slow
def test_a_unet_gets_its_three_fixes_from_one_run(check, tmp_path, no_settings):
    model, x = load(UNET, tmp_path).model, torch.randn(1, 3, 8, 8)
    before = model(x)
    failure = check(model, x, fixes=True)
    assert failure.status == "fallback"
    assert [(fix.summary.split()[0], fix.status) for fix in helpful(failure)] == [
        ("avg_pool2d", "delegated"),
        ("upsample_bilinear2d", "delegated"),
        ("relu", "delegated"),
    ]
    assert type(model.down[0]) is nn.AvgPool2d
    assert torch.equal(model(x), before)
    text = describe_failure(failure)
    assert "+ return self.head(torch.cat([x, y.clamp(min=0)], 1))" in text
    assert check(load(pasted(text, UNET), tmp_path).model, x).status == "delegated"


@pytest.mark.essential
def test_the_cheapest_rewrite_that_passes_is_offered(check, make_session, monkeypatch, no_settings):
    def rewrite(summary, expression):
        def squared(op):
            return expression

        return Rewrite(squared, summary, ("square",))

    rewrites = [
        rewrite("the long way", "(x * x + x) - x"),
        rewrite("the short way", "x * x"),
        rewrite("on the CPU", "x.clone().square()"),
    ]
    monkeypatch.setattr("pytest_delegation.diagnose.source.edits.REWRITES", rewrites)
    failure = check(Squares(), image(), fixes=True, session=make_session())
    assert [(fix.summary, fix.status) for fix in failure.fixes] == [
        ("square the short way", "delegated")
    ]
    cycles = failure.estimates.cycles
    assert f"The {cycles:,} cycles of the model as it is leave out its 1 op on the CPU." in (
        describe_failure(failure)
    )


TWO_METHODS = """\
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 1)

    def masked(self, x):
        return self.conv(x).tril()

    def small(self, x):
        return self.masked(x)

    def large(self, x):
        return self.masked(x)

torch.manual_seed(0)
model = Model().eval()
"""


def test_a_line_that_two_methods_run_is_mended_in_both(check, tmp_path, no_settings):
    methods = {"small": torch.randn(1, 3, 4, 4), "large": torch.randn(1, 3, 6, 6)}
    failure = check(load(TWO_METHODS, tmp_path).model, None, methods=methods, fixes=True)
    assert [fix.status for fix in failure.fixes] == ["delegated"]
    mended = load(pasted(describe_failure(failure), TWO_METHODS), tmp_path).model
    assert check(mended, None, methods=methods).status == "delegated"


def test_a_model_that_takes_uint8_gets_a_file_that_takes_the_same_bytes(check, no_settings):
    class Scales(Conv):
        def forward(self, x):
            return self.conv(x.float() / 255)

    # An observer would fit its scale to this narrow range.
    model, x = Scales(), torch.randint(40, 200, image().shape, dtype=torch.uint8)
    (fix,) = check(model, x, fixes=True).fixes
    names = {"check": check, "model": model, "inputs": x}
    exec("\n".join(fix.definitions), names)
    mended = eval(f"check(model, {fix.code})", names)
    (taken,) = mended.program_inputs
    assert (fix.status, mended.status) == ("delegated", "delegated")
    assert (taken.dtype, taken.scale, taken.zero_point) == ("uint8", 1, 0)


def test_a_script_that_leaves_the_guards_in_is_told_so(check):
    def lower(model, inputs):
        spec = plain_recipe.EthosUCompileSpec("ethos-u55-128")
        quantizer = plain_recipe.EthosUQuantizer(spec)
        quantizer.set_global(plain_recipe.get_symmetric_quantization_config())
        exported = torch.export.export(model, (inputs,))
        prepared = plain_recipe.prepare_pt2e(exported.module(), quantizer)
        prepared(inputs)
        return plain_recipe.to_edge_transform_and_lower(
            torch.export.export(plain_recipe.convert_pt2e(prepared), (inputs,)),
            partitioner=[plain_recipe.EthosUPartitioner(spec)],
        )

    failure = check(nn.Sequential(Conv(), nn.Softmax(1)).eval(), image(), lower=lower, fixes=True)
    assert "Call .module(check_guards=False)." in failure.error.message
    assert [(fix.code, fix.status) for fix in failure.fixes] == [
        (".module(check_guards=False)", "delegated")
    ]


def test_what_remains_is_named(check):
    text = describe_failure(check(SquaresAndSorts(), image(), fixes=True))
    assert "Tried, and it mends a part:" in text
    assert "+ return square_as_product(self.conv(x)).sort().values" in text
    assert "What remains:\n          on the CPU: aten.sort.default in SquaresAndSorts" in text
    assert 'Tried, and no help: target="ethos-u85-256" (2 CPU ops).' in text


def test_a_mended_model_is_held_to_the_budgets(check, no_settings):
    (fix,) = check(Squares(), image(), fixes=True, max_cycles=1).fixes
    assert (fix.helps, fix.status) == (True, "over_budget")
    assert fix.remaining == (f"over max_cycles by {fix.cycles - 1:,}",)


def test_a_rewrite_that_changes_the_floats_is_never_lowered(
    check, make_session, monkeypatch, lowered, no_settings
):
    wrong = Rewrite(lambda op: "x * x * 1.01", "nearly", ("square",))
    monkeypatch.setattr("pytest_delegation.diagnose.source.edits.REWRITES", [wrong])
    assert check(Squares(), image(), fixes=True, session=make_session()).fixes == ()
    assert len(lowered) == 1


def test_a_passing_check_tries_nothing(check, monkeypatch):
    monkeypatch.setattr("pytest_delegation.run.diagnose", None)
    assert check(Conv(), image(), fixes=True, shrink=True).status == "delegated"


def test_alike_failures_and_later_runs_share_what_was_tried(
    check, make_session, tmp_path, lowered, no_settings
):
    model, x, first_run = Squares(), image(), make_session(tmp_path)
    first = check(model, x, fixes=True, session=first_run)
    assert (len(lowered), first.fixes[0].status) == (2, "delegated")
    other = check(model, x, layout="contiguous", fixes=True, session=first_run)
    assert "Tried in the layout given, and it passes:" in describe_failure(other)
    later = check(model, x, fixes=True, session=make_session(tmp_path))
    assert (len(lowered), other.fixes, later.fixes) == (4, first.fixes, first.fixes)
    stricter = check(model, x, fixes=True, session=first_run, max_cycles=1)
    assert stricter.fixes[0].status == "over_budget"


def test_fix_seconds_limits_the_search_and_a_larger_one_tries_again(
    check, make_session, tmp_path, lowered, no_settings
):
    model, x = Squares(), image()
    stopped = check(model, x, fixes=True, fix_seconds=1e-9, session=make_session(tmp_path))
    assert (len(lowered), stopped.fixes) == (1, ())
    assert "Trying stopped at its limit. A larger fix_seconds" in describe_failure(stopped)
    assert check(model, x, fixes=True, session=make_session(tmp_path)).fixes


def test_an_unchanged_failure_has_its_fixes_without_an_export(
    check, make_session, tmp_path, monkeypatch, no_settings
):
    model, x = Squares(), image()
    first = check(model, x, fixes=True, session=make_session(tmp_path))
    monkeypatch.setattr(torch.export, "export", None)
    again = check(model, x, fixes=True, session=make_session(tmp_path))
    assert first.fixes
    assert again == replace(first, reused=True)


def test_a_bug_in_trying_leaves_the_diagnosis(check, monkeypatch):
    monkeypatch.setattr(diagnose, "STRATEGIES", (None,))
    result = check(Sorts(), image(), fixes=True, max_delegates=7)
    assert result.status == "fallback"
    assert "This is a bug in pytest-delegation" in result.warnings[-1]


def test_the_users_own_function_lowers_the_mended_model(check):
    def lower(model, inputs):
        return plain_recipe.lower(model.eval(), inputs, "ethos-u55-128")

    (fix,) = check(Squares().train(), image(), lower=lower, fixes=True).fixes
    assert (fix.summary, fix.status) == ("square as a product", "delegated")


def test_an_exported_program_gets_fixes_too(check, no_settings):
    program = torch.export.export(nn.Sequential(Conv(), nn.AvgPool2d(4)), (image(),))
    (fix,) = check(program, None, fixes=True).fixes
    assert "model.get_submodule('1').__class__ = SmallerPools" in fix.code


def test_another_npu_is_named_if_it_passes(check):
    class Signs(Conv):
        def forward(self, x):
            return self.conv(x) * torch.where(x[:, :1] > 0, x[:, 1:2], x[:, 2:])

    (fix,) = check(Signs(), image(), fixes=True).fixes
    assert (fix.kind, fix.code, fix.status) == ("setting", 'target="ethos-u85-256"', "delegated")
    assert "marker" in fix.goes


def test_a_float_model_is_tried_quantized_and_not_rewritten(check):
    (fix,) = check(nn.Sequential(Conv(), nn.ReLU()), image(), quantize=False, fixes=True).fixes
    assert (fix.code, fix.status) == ("quantize=True", "delegated")
    assert "arguments of the check" in fix.goes
