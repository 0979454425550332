"""Models whose state the firmware feeds back."""

import pytest
import torch
from torch import nn

import plain_recipe
from pytest_delegation.report.paragraphs.numerics import inferred_state
from support import describe_failure, only_on

pytestmark = pytest.mark.plumbing


class Sums(nn.Module):
    """Its state grows, so the state's output has a wider range than its input."""

    def forward(self, frame, total):
        total = total + frame
        return total * 0.5, total


def frames():
    return torch.cat([torch.rand(23, 8), torch.full((1, 8), 4.0)])


def late(result):
    return {each.name: each.sqnr_db for each in result.accuracy.outputs}["output 0, late steps"]


@pytest.mark.essential
def test_a_state_with_two_scales_is_a_mismatch_and_its_fix_passes(check):
    data = frames()
    arguments = {"state": {1: 1}, "calibration": data, "quantized_io": True}
    inputs = (data[:1], torch.zeros(1, 8))
    result = check(Sums(), inputs, fixes=True, **arguments)

    (state,) = result.state
    assert (result.status, state.returns.scale > state.takes.scale) == ("mismatch", True)
    assert "Output 1 is fed back as input 1, and they differ" in describe_failure(result)
    (fix,) = result.fixes
    pasted = {}
    exec("\n".join(fix.definitions), pasted)
    mended = check(Sums(), inputs, **arguments, **eval(f"dict({fix.code})", pasted))
    assert (fix.status, mended.status) == ("delegated", "delegated")
    assert mended.state[0].takes == mended.state[0].returns
    # The bytes were copied as they are, in both runs.
    assert late(result) < 12 < 20 < late(mended)


def test_state_that_the_data_shows_is_judged_alike(check):
    data = frames().split(1)
    rollout = [(frame, sum(data[:n], torch.zeros(1, 8))) for n, frame in enumerate(data)]
    result = check(Sums(), rollout[0], calibration=rollout, quantized_io=True)
    assert (result.status, late(result) < 12) == ("mismatch", True)
    assert inferred_state(result).endswith("judged as with state={1: 1}.")
    assert inferred_state(result) in describe_failure(result)


class Leaks(nn.Module):
    def forward(self, frame, total):
        total = total + frame * 0.003
        return total * 0.5, total


def test_an_error_that_adds_up_fails_the_late_steps(check):
    """Each frame adds less than half a step, so the quantized state never moves."""
    data = torch.ones(100, 8) + torch.rand(100, 8) / 10
    start = torch.linspace(-0.1, 1.6, 8)[None]
    inputs, arguments = (data[:1], start), {"calibration": data, "min_sqnr": 14}
    result = check(Leaks(), inputs, state={1: 1}, **arguments)
    whole = next(each for each in result.accuracy.outputs if each.name == "output 0")
    assert (result.status, late(result) < 14 < whole.sqnr_db) == ("degraded", True)
    assert "output 0, late steps" in describe_failure(result)


def test_a_finished_program_is_run_in_a_closed_loop(check):
    data = frames().split(1)
    rollout = [(frame, sum(data[:n], torch.zeros(1, 8))) for n, frame in enumerate(data)]
    edge = lowered_with_integers(Sums(), rollout)
    result = check(Sums(), rollout[0], program=edge, state={1: 1}, calibration=data_of(rollout))
    assert (result.status, result.against_model.matches) == ("mismatch", True)
    assert late(result) < 12


def data_of(rollout):
    return [frame for frame, _ in rollout]


def lowered_with_integers(model, rollout):
    recipe = plain_recipe
    spec = recipe.EthosUCompileSpec("ethos-u55-128")
    quantizer = recipe.EthosUQuantizer(spec).set_global(recipe.get_symmetric_quantization_config())
    module = torch.export.export(model, rollout[0]).module(check_guards=False)
    prepared = recipe.prepare_pt2e(module, quantizer)
    for sample in rollout:
        prepared(*sample)
    edge = recipe.to_edge_transform_and_lower(
        torch.export.export(recipe.convert_pt2e(prepared), rollout[0]),
        partitioner=[recipe.EthosUPartitioner(spec)],
    )
    return edge.transform(
        [recipe.QuantizeInputs(edge, [0, 1]), recipe.QuantizeOutputs(edge, [0, 1])]
    )


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.key = nn.Embedding(8, 8), nn.Linear(8, 8)
        self.register_buffer("keys", torch.zeros(1, 4, 8))

    def forward(self, token, position):
        x = self.embed(token)
        self.keys[:, position] = self.key(x)
        return x @ self.keys.transpose(1, 2)


@only_on((1, 6))
def test_the_write_to_a_cache_is_named_and_gets_a_form_that_passes(check):
    steps = [(torch.tensor([[n]]).int(), torch.tensor([n % 4]).int()) for n in range(8)]
    model, options = Cached().eval(), {"calibration": steps, "target": "ethos-u85-256"}
    result = check(model, steps[0], fixes=True, **options)
    assert result.error.source_line == "self.keys[:, position] = self.key(x)"
    assert "writes to the buffer keys" in result.error.message

    (fix,) = [fix for fix in result.fixes if fix.helps]
    pasted = {"model": model, "inputs": steps[0], "check": check, "options": options}
    exec("\n".join(fix.definitions), pasted)
    assert fix.status == eval(f"check({fix.code}, **options)", pasted).status == "delegated"
