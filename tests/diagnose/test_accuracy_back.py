"""The search for a quantizer that brings the accuracy back."""

import ast
import copy
import inspect
import textwrap
from dataclasses import replace
from functools import partial

import pytest
import torch
from executorch.backends.arm import quantizer as arm
from executorch.backends.arm.ethosu import EthosUCompileSpec
from torch import nn

import plain_recipe
from pytest_delegation.diagnose.accuracy import quantizer_passes as mends
from support import describe_failure, only_on
from tiny_models import image, sixteen_bits


def loud_channel():
    """One channel is 200 times the rest, and the next layer takes that back."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8, bias=False))
    model[0].weight.data[1] *= 200
    model[0].bias.data[1] = 0
    model[2].weight.data[1] /= 200
    return model.eval(), image(), {"calibration": image(4), "evaluation": image(4), "min_sqnr": 20}


def pasted(failure, **names):
    """What a reader gets who copies the printed code, with the line that uses it."""
    before, _, rest = describe_failure(failure).partition("It needs this below your imports:\n")
    lines = rest.splitlines()
    end = next((n for n, line in enumerate(lines) if line[:10].strip()), len(lines))
    code = textwrap.dedent("\n".join(lines[:end]))
    assert "pytest_delegation" not in code
    exec(code, names)
    return before.strip().splitlines()[-1].strip(), names


def pasted_options(failure, **names):
    line, names = pasted(failure, **names)
    return eval(f"dict({line})", names)


@pytest.mark.essential
def test_loud_channels_are_evened_out_for_nothing(check):
    model, x, data = loud_channel()
    before = copy.deepcopy(model.state_dict())
    failure = check(model, x, fixes=True, **data)
    best = failure.fixes[0]
    assert (failure.status, best.status) == ("degraded", "delegated")
    assert (best.summary, best.cycles) == ("even out channels", failure.estimates.cycles)
    cycles = [fix.cycles for fix in failure.fixes if fix.status == "delegated"]
    assert len(cycles) > 1
    assert cycles == sorted(cycles)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    mended = check(model, x, **data, **pasted_options(failure))
    assert (mended.status, mended.accuracy.sqnr_db) == ("delegated", best.accuracy.sqnr_db)


@pytest.mark.slow
def test_the_search_is_cached(check, make_session, tmp_path, monkeypatch):
    model, x, data = loud_channel()
    options = {"fixes": True, "target": "xnnpack", **data}
    first = check(model, x, session=make_session(tmp_path), **options)
    assert first.fixes[0].summary == "weights per channel; even out channels"
    monkeypatch.setattr("pytest_delegation.diagnose.STRATEGIES", None)
    again = check(model, x, session=make_session(tmp_path), **options)
    assert replace(again, reused=first.reused) == first


@pytest.mark.plumbing
def test_mixed_units_are_evened_out_and_show_a_missed_budget(check):
    units = torch.tensor([200.0, 1, 1]).view(3, 1, 1)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 32, 3, padding=1)).eval()
    model[0].weight.data /= units
    data = {"calibration": image(4) * units, "min_sqnr": 20, "max_cycles": 10}
    failure = check(model, image() * units, fixes=True, **data)
    best = failure.fixes[0]
    assert (best.status, best.helps) == ("over_budget", True)
    assert "even out the inputs" in best.summary
    assert "16 bits" in best.summary
    assert best.accuracy.sqnr_db >= 20
    text = describe_failure(failure)
    assert f"over max_cycles by {best.cycles - 10:,}" in text
    assert "no help" not in text


def test_the_floor_is_named_and_lowered_in_the_users_own_quantizer(check):
    model, x = nn.Linear(16, 16, bias=False).eval(), torch.randn(1, 16) * 0.001
    failure = check(model, x, quantizer=sixteen_bits, min_sqnr=30, fixes=True)
    assert "the quantizer's floor" in failure.accuracy.worst_layers[0].cause
    assert [fix.summary for fix in failure.fixes] == ["a floor of 2**-20"]
    options = pasted_options(failure, sixteen_bits=sixteen_bits)
    assert check(model, x, min_sqnr=30, **options).status == "delegated"

    hopeless = check(model, x, quantizer=sixteen_bits, min_sqnr=150, fixes=True)
    assert not any("16 bits" in trial.summary for trial in hopeless.quick_trials)
    assert "Tried, and nothing passes. These came nearest:" in describe_failure(hopeless)


@pytest.mark.plumbing
def test_an_export_script_is_mended_from_inside(check, monkeypatch):
    model, x, data = loud_channel()
    samples = data.pop("calibration").split(1)

    def lower(model, x):
        return plain_recipe.lower(model, x, "ethos-u55-128", calibration=samples)

    monkeypatch.setattr("pytest_delegation.diagnose.MOST_TRIALS", 1)
    failure = check(model, x, lower=lower, fixes=True, **data)
    line, names = pasted(failure)
    assert (line, failure.fixes[0].status) == (
        "quantizer = mended(quantizer, samples)",
        "delegated",
    )
    assert "The search stopped at its limit" in describe_failure(failure)

    make = plain_recipe.EthosUQuantizer
    mended = partial(names["mended"], samples=[(each,) for each in samples])
    monkeypatch.setattr(plain_recipe, "EthosUQuantizer", lambda spec: mended(make(spec)))
    assert (
        check(model, x, lower=lower, **data).accuracy.sqnr_db == failure.fixes[0].accuracy.sqnr_db
    )


class Logarithm(nn.Conv2d):
    def forward(self, x):
        return super().forward(torch.log(x + 0.01))


@only_on((1, 6))
def test_what_is_right_in_pytorch_and_lowers_wrongly_is_not_offered(check):
    x = image(4, size=12).square() * 2
    failure = check(Logarithm(3, 4, 3).eval(), x[:1], calibration=x, min_sqnr=25, fixes=True)
    worst = failure.accuracy.worst_layers[0]
    assert (worst.op, worst.cause[:30]) == ("input x", "The log after it is steep near")
    wide = [fix for fix in failure.fixes if "16 bits" in fix.summary]
    assert {(fix.status, fix.helps) for fix in wide} == {("mismatch", False)}
    assert all(fix.accuracy.sqnr_db >= 25 and "aten.log" in fix.remaining[0] for fix in wide)


# The mends themselves, on graphs that are not lowered.


def quantizer():
    made = arm.EthosUQuantizer(EthosUCompileSpec("ethos-u55-128"))
    return made.set_global(arm.get_symmetric_quantization_config())


def graph_of(model, x):
    return torch.export.export(copy.deepcopy(model), (x,)).module(check_guards=False)


CHAINS = {
    "groups": ([nn.Conv2d(4, 8, 1), nn.ReLU(), nn.Conv2d(8, 4, 3, groups=2)], (2, 4, 6, 6)),
    "pool": ([nn.Conv1d(4, 8, 1), nn.MaxPool1d(2), nn.Conv1d(8, 4, 1, bias=False)], (2, 4, 6)),
    "tokens": ([nn.Linear(4, 8), nn.LeakyReLU(), nn.Linear(8, 4)], (2, 3, 4)),
    "curved": ([nn.Linear(4, 8), nn.Sigmoid(), nn.Linear(8, 4)], (2, 4)),
}


@pytest.mark.real
@pytest.mark.parametrize("mend", [mends.even_out_channels, mends.even_out_inputs])
@pytest.mark.parametrize("name", CHAINS)
def test_evening_out_keeps_the_float_outputs(name, mend):
    class Plain:
        def transform_for_annotation(self, model):
            model.recompile()
            return model

    layers, shape = CHAINS[name]
    model, x = nn.Sequential(*copy.deepcopy(layers)), torch.randn(shape)
    model[0].weight.data[0] *= 100
    x.select(-1 if isinstance(model[0], nn.Linear) else 1, 0).mul_(50)
    mend(plain := Plain(), [(x,)])
    evened = plain.transform_for_annotation(graph_of(model, x))
    torch.testing.assert_close(evened(x), model(x), rtol=1e-3, atol=1e-2)
    is_kept = torch.equal(evened.get_parameter("0.weight"), model[0].weight)
    assert is_kept == (name == "curved" and mend is mends.even_out_channels)


@pytest.mark.real
def test_corrected_biases_take_back_the_shift_of_rounded_weights():
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    # The small weights round to zero, and their inputs are large on average.
    model, x = nn.Linear(64, 4), 1 + torch.randn(32, 64) / 100
    model.weight.data.fill_(0.003)[:, 0] = 1

    def shift(quantizer):
        prepared = prepare_pt2e(graph_of(model, x), quantizer)
        prepared(x)
        return float((convert_pt2e(prepared)(x) - model(x)).detach().mean().abs())

    mends.correct_biases(corrected := quantizer(), [(x,)])
    assert shift(corrected) < shift(quantizer()) / 3


def test_the_mends_need_nothing_of_this_package():
    nodes = list(ast.walk(ast.parse(inspect.getsource(mends))))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [node.names[0].name for node in nodes if isinstance(node, ast.Import)]
    allowed = {"copy", "dataclasses", "operator", "typing", "torch", "torchao"}
    assert {name.split(".")[0] for name in names} <= allowed


@only_on((1, 6))
def test_a_layer_norm_keeps_its_quiet_rows(check):
    """One token is far louder than the rest, as in BERT."""
    loudness = torch.tensor([100.0, 1, 1, 1]).view(1, 4, 1)
    model, x = nn.Sequential(nn.LayerNorm(32)).eval(), torch.randn(1, 4, 32) * loudness
    options = {"quantizer": sixteen_bits, "min_sqnr": 35, "target": "ethos-u85-256"}
    failure = check(model, x, fixes=True, **options)
    assert failure.fixes[0].summary.startswith("level the inputs of layer norms")
    assert check(model, x, **options | pasted_options(failure, sixteen_bits=sixteen_bits)).passed
