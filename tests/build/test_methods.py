"""Programs with several methods."""

import copy
import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import methods_recipe
from pytest_delegation import assert_fully_delegated, load
from stateful import Captioner, Listener
from support import describe_failure, flatc_found, only_on
from tiny_models import miscompiled

U55 = "ethos-u55-128"
FRAMES = torch.randn(12, 10, generator=torch.Generator().manual_seed(0))
LISTENS = {"reset": (), "step": FRAMES[:1]}
CONVERSIONS = {f"quantized_decomposed.{op}_per_tensor": 2 for op in ("quantize", "dequantize")}
ALLOW = {"aten.full_like": 1, **CONVERSIONS}
keeps_buffers = only_on((1, 6))
lower = partial(methods_recipe.lower, target=U55, calibration={"step": FRAMES[:, None, None]})


class Two(nn.Module):
    def __init__(self, second):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3), second

    def encode(self, x):
        return self.first(x)

    def decode(self, x):
        return self.second(x)


def both(channels=3):
    return {"encode": torch.randn(1, 3, 8, 8), "decode": torch.randn(1, channels, 6, 6)}


@pytest.mark.essential
def test_each_method_has_its_own_figures(check):
    methods = {"encode": torch.rand(1, 3, 8, 8), "decode": (torch.rand(1, 8), torch.rand(1, 16))}
    result = check(Captioner().eval(), None, methods=methods, quantized_io=True, max_cycles=10)

    decode, encode = result.methods
    assert [tensor.shape for tensor in decode.program_inputs] == [(1, 8), (1, 16)]
    assert [(t.shape, t.dtype, bool(t.scale)) for t in encode.program_outputs] == [
        ((1, 16), "int8", True)
    ]
    for method in result.methods:
        assert (method.delegates, method.accuracy.method) == (1, method.name)
        assert method.numerics.matches
        assert method.numerics.layers_compared
    assert result.program_run.matches
    assert result.estimates.cycles == encode.cycles + decode.cycles
    (budget,) = result.budgets
    assert (budget.method, budget.figure) == ("encode", encode.cycles)


@pytest.mark.plumbing
def test_wrong_numbers_name_their_method(check):
    result = check(Two(miscompiled()[0]).eval(), None, methods=both())
    assert result.status == "mismatch"
    assert {m.name: m.numerics.matches for m in result.methods} == {"decode": False, "encode": True}
    assert result.wrong_layer.sample == "the example input of decode"
    assert result.wrong_layer.module.startswith("second.")


class Smooth(Two):
    def decode(self, x):
        return F.mish(self.second(x))


@pytest.mark.plumbing
def test_a_fallback_names_its_method_and_its_fix_is_tried_on_the_whole(check, tmp_path):
    model = Smooth(nn.Conv2d(3, 4, 1)).eval()
    result = check(model, None, methods=both(), fixes=True, artifacts=tmp_path)
    assert {(op.method, op.module_class) for op in result.cpu_ops} == {("decode", "Smooth")}
    (fix,) = [fix for fix in result.fixes if fix.kind == "rewrite"]
    assert (fix.status, fix.replaces) == ("delegated", "return F.mish(self.second(x))")
    assert fix.cycles > result.methods[1].cycles
    assert (tmp_path / "graph_lowered.txt").read_text().count("# The method ") == 2
    (inputs, _), *_ = torch.load(tmp_path / "inputs.pt")
    assert inputs[0].shape == (1, 3, 6, 6)


@only_on((1, 6))
def test_an_own_script_gets_fixes_for_its_methods(check):
    methods = both()
    script = partial(lower, calibration={name: [(x,)] for name, x in methods.items()})
    result = check(
        Smooth(nn.Conv2d(3, 4, 1)).eval(), None, methods=methods, lower=script, fixes=True
    )
    assert {op.method for op in result.cpu_ops} == {"decode"}
    (fix,) = result.fixes
    assert (fix.status, fix.replaces) == ("delegated", "return F.mish(self.second(x))")


class Scales(Two):
    def decode(self, x, *, gain):
        return self.second(x) * gain


@pytest.mark.plumbing
def test_a_method_takes_kwargs_and_dynamic_shapes(check):
    result = check(
        Scales(nn.Conv2d(3, 4, 1)).eval(),
        None,
        target="xnnpack",
        methods=both(),
        kwargs={"decode": {"gain": torch.rand(1, 4, 6, 6)}},
        dynamic_shapes={"encode": {"x": {2: torch.export.Dim("height", min=5, max=12)}}},
    )
    decode, encode = result.methods
    assert result.status == "delegated", describe_failure(result)
    assert [each.shape for each in decode.program_inputs] == [(1, 3, 6, 6), (1, 4, 6, 6)]
    assert [each.shape for each in encode.program_inputs] == [(1, 3, 12, 8)]
    assert len({each.sample for each in encode.numerics.comparisons}) == 3


@pytest.mark.plumbing
def test_an_error_names_its_method(check):
    result = check(Two(nn.Conv2d(5, 4, 1)).eval(), None, methods=both())
    assert describe_failure(result).startswith("Two.decode failed in stage eager")


@keeps_buffers
@pytest.mark.real
@pytest.mark.essential
def test_a_reset_passes_and_the_buffer_is_shared(run, pytester):
    done = run(
        f"""
        from stateful import Listener

        def scores(model):
            frame = torch.ones(1, 10)
            first, second = model.step(frame), model.step(frame)
            model.reset()
            return float(torch.equal(first, model.step(frame)) and not torch.equal(first, second))

        @marked("{U55}", layouts=["given"], allow={ALLOW}, min_metric=1)
        def test_it(delegation):
            frames = torch.randn(12, 10)
            methods, data = {{"reset": (), "step": frames[:1]}}, {{"step": frames}}
            delegation.check(Listener().eval(), methods=methods, calibration=data, metric=scores)
        """,
        *("--delegation-bundle=out", "--delegation-html=report.html", "--delegation-strict"),
        *("--delegation-baseline=base.json", "--delegation-update-baseline"),
    )
    (case,) = done.cases
    assert (case["outcome"], case["methods_without_delegate"]) == ("passed", []), done.output
    reset, step = case["methods"]
    assert {each["buffer"] for each in reset["numerics"]["comparisons"]} == {"heard"}
    assert "late steps" in [each["part"] for each in step["accuracy"]["outputs"]]
    assert "The method <code>step</code>" in (pytester.path / "report.html").read_text()
    baseline = json.loads((pytester.path / "base.json").read_text())
    ((entry,),) = baseline["tests"]["test_user.py::test_it"].values()
    assert (baseline["format"], entry["method_cycles"]) == (2, {"step": step["cycles"]})
    (header,) = pytester.path.glob("out/*/model.h")
    assert "#define MODEL_METHOD_STEP_INPUT0_COUNT 10\n" in header.read_text()
    assert "#define MODEL_SHARED_PLANNED_BUFFER 1\n" in header.read_text()


@pytest.fixture(scope="module")
def listener():
    torch.manual_seed(0)
    model = Listener().eval()
    with flatc_found():
        return model, lower(copy.deepcopy(model), LISTENS)


@keeps_buffers
@pytest.mark.real
def test_a_finished_program_counts_and_keeps_its_buffer_once(listener):
    _, program = listener
    result = assert_fully_delegated(program, target=U55, allow=ALLOW)
    reset, step = (
        plan.non_const_buffer_sizes for plan in program.executorch_program.execution_plan
    )
    assert result.memory.planned_bytes == reset[1] + step[1] + 16 * 4
    assert [len(method.program_inputs) for method in result.methods] == [0, 1]

    loaded = load(program)
    first, second = (loaded.run("step", FRAMES[:1]) for _ in range(2))
    loaded.run("reset")
    assert torch.equal(loaded.run("step", FRAMES[:1]), first)
    assert not torch.equal(second, first)


@keeps_buffers
def test_each_method_of_a_finished_program_is_held_against_the_model(check, listener):
    model, program = listener
    options = {"methods": LISTENS, "calibration": {"step": FRAMES}, "allow": ALLOW}
    assert check(model, None, program=program, **options).status == "delegated"
    retrained = copy.deepcopy(model)
    retrained.hear.weight.data *= -1
    stale = check(retrained, None, program=program, **options)
    assert (stale.status, stale.against_model.method) == ("mismatch", "step")


@keeps_buffers
def test_an_own_script_must_share_the_buffer(check):
    options = {"methods": LISTENS, "allow": ALLOW}
    result = check(Listener().eval(), None, lower=lower, **options)
    assert (result.status, result.accuracy.samples) == ("delegated", len(FRAMES))
    apart = check(Listener().eval(), None, lower=partial(lower, shares_buffers=False), **options)
    assert apart.status == "mismatch"
    assert "share_mutable_buffers=True" in describe_failure(apart)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(10, 10)
        self.register_buffer("memory", torch.zeros(1, 10))

    def encode(self, x):
        self.memory.copy_(self.layer(x))

    def decode(self, x):
        return x + self.memory


@keeps_buffers
def test_a_buffer_that_became_a_constant_is_a_mismatch(check):
    methods = {"encode": FRAMES[:1], "decode": FRAMES[1:2]}
    result = check(Remembers().eval(), None, methods=methods, allow=CONVERSIONS, fixes=True)
    (lost,) = result.unshared_buffers
    assert (result.status, lost.method, lost.is_constant) == ("mismatch", "decode", True)
    (fix,) = result.fixes
    assert (fix.code, fix.status) == ("self.memory.copy_(self.memory)", "delegated")


@only_on((1, 6))
def test_a_cortex_m_that_loses_a_buffer_fails_without_a_crash(check):
    options = {"methods": LISTENS, "allow": ALLOW, "target": "cortex-m55"}
    assert check(Listener().eval(), None, **options).lost_buffer_updates == ("heard",)


@pytest.mark.plumbing
def test_methods_run_on_executorchs_runtime_and_are_cached(check):
    model, methods = Two(nn.Conv2d(3, 4, 1)).eval(), both()
    first, again = (check(model, None, methods=methods, target="xnnpack") for _ in range(2))
    assert [method.numerics.runner for method in first.methods] == ["runtime", "runtime"]
    assert (first.status, first.reused, again.reused) == ("delegated", False, True)
    model.second.bias.data += 1
    assert not check(model, None, methods=methods, target="xnnpack").reused
