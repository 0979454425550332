"""The search for memory and time, and the cheap fixes, with the real tools."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from installed import EXECUTORCH
from pytest_delegation import EthosU
from pytest_delegation.backends.ethos_u.board import flags_for
from pytest_delegation.build.producers import RecipeBuild
from pytest_delegation.checks.costs import by_block, by_kind
from pytest_delegation.core.findings import LayerCost
from support import describe_failure, only_on


def stem():
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 4, 3, 2, 1)
    torch.manual_seed(0)
    return nn.Sequential(*layers).eval(), torch.rand(1, 3, 32, 32)


@pytest.fixture
def lowerings(monkeypatch):
    made, stage = [], vars(RecipeBuild)["lowered"]
    run = stage._run

    def lowered(build):
        made.append(build.case.layout)
        return run(build)

    monkeypatch.setattr(stage, "_run", lowered)
    return made


@pytest.mark.essential
def test_settings_are_tried_on_the_lowered_graph_and_hold_for_a_whole_check(check, lowerings):
    model, x = stem()
    limits = {"layout": "channels_last", "max_ram": 14_000}
    result = check(model, x, fixes=True, **limits)
    best, *others = result.fixes
    assert (result.status, best.status) == ("over_budget", "delegated")
    # The second shows whether the layout is to blame.
    assert lowerings == ["channels_last", "contiguous"]
    not_enough = [fix for fix in others if fix.helps and fix.status == "over_budget"]
    assert {"integer inputs and outputs", "Vela's --optimise=Size"} <= {
        f.summary for f in not_enough
    }
    text = describe_failure(result)
    assert "(helps, but is not enough)" in text
    assert "By block:" in text
    pasted = eval(f"dict({', '.join(best.code.splitlines())})", {"EthosU": EthosU})
    again = check(model, x, **limits, **pasted)
    assert (again.status, again.estimates.cycles) == ("delegated", best.cycles)
    assert (again.memory.ram_bytes, again.memory.pte_bytes) == (
        best.ram_bytes,
        best.figures["pte_bytes"],
    )


@pytest.mark.plumbing
def test_a_schedule_for_size_gets_the_room_that_the_budget_leaves(check):
    model, x = stem()
    limits = {"layout": "channels_last", "quantized_io": True}
    fastest = check(model, x, **limits)
    board = EthosU("ethos-u55-128", extra_flags=["--optimise=Size"])
    ram = fastest.memory.ram_bytes - 1_000
    result = check(model, x, target=board, max_cycles=1, max_ram=ram, fixes=True, **limits)
    tried = [fix for fix in result.fixes if fix.summary.startswith("Vela's --arena-cache-size")]
    assert [fix.ram_bytes <= ram for fix in tried] == [True]


@pytest.mark.plumbing
@pytest.mark.skipif(EXECUTORCH < (1, 6), reason="older releases take more cycles")
def test_the_commands_of_each_candidate_are_run(check, monkeypatch):
    from pytest_delegation.backends.ethos_u import lowering

    payloads, check_commands = set(), lowering.check_commands

    def noted(by_method, reference, child, program, calls):
        payloads.add(program.pte)
        return check_commands(by_method, reference, child, program, calls)

    monkeypatch.setattr(lowering, "check_commands", noted)
    model, x = nn.Conv1d(32, 32, 3).eval(), torch.rand(1, 32, 128)
    result = check(model, x, target="ethos-u55-32", fixes=True, max_cycles=9_000)
    assert len(payloads) == 1 + len(result.fixes)
    assert [fix.code for fix in result.fixes if fix.status == "delegated"] == [
        'target="ethos-u55-128"'
    ]


def test_a_layer_waits_for_its_weights_or_for_arithmetic(check):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8 * 14 * 14, 32))
    result = check(model.eval(), torch.rand(1, 3, 16, 16), layout="channels_last")
    waits = {each.name: each.waits_for for each in result.op_kinds}
    assert (waits["conv2d"], waits["linear"]) == ("arithmetic", "weights")
    for groups in (result.op_kinds, result.blocks):
        assert sum(each.cycles for each in groups) == sum(each.cycles for each in result.layers)


def test_a_block_with_most_of_the_cycles_is_taken_apart():
    cycles = {
        "body.0.conv": 30,
        "body.1.conv": 20,
        "body.1.act": 10,
        "head.a": 15,
        "head.b": 15,
        None: 10,
    }
    costs = [
        LayerCost(
            op="cat" if n < 20 else "conv2d", module=path, cycles=n, sram_bytes=n, weight_bytes=1
        )
        for path, n in cycles.items()
    ]
    found = {
        each.name: (each.cycles, each.sram_bytes, each.weight_bytes) for each in by_block(costs)
    }
    assert found == {
        "body[0]": (30, 30, 1),
        "body[1]": (30, 20, 2),
        "head": (30, 15, 2),
        "outside any submodule": (10, 10, 1),
    }
    assert [(each.name, each.cycles) for each in by_kind(costs)] == [("conv2d", 50), ("cat", 50)]


@pytest.mark.parametrize(
    ("schedule", "own", "flags"),
    [
        ("speed", [], None),
        ("size", ["--optimise Size"], None),
        ("speed", ["--optimise=Size", "--timing"], ["--timing", "--optimise=Performance"]),
        (64, ["--optimise=Size --arena-cache-size=9"], ["--arena-cache-size=64"]),
    ],
)
def test_a_schedule_replaces_only_its_own_flags(schedule, own, flags):
    assert flags_for(schedule, own) == flags


class Calls(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer, x)


def pasted(fix, **names):
    exec("\n".join([*fix.definitions, fix.code]), names)
    return names


@only_on((1, 6))
def test_a_late_clamp_is_moved_for_no_cycles(check):
    blur = nn.Conv2d(3, 3, 3, padding=1, groups=3, bias=False)
    blur.weight.data.fill_(0.6)
    model = Calls(blur, lambda blur, x: F.interpolate(blur(x), scale_factor=2.0).clamp(0, 1))
    x = torch.rand(1, 3, 16, 16) * torch.linspace(0, 1, 16) ** 3
    result = check(model.eval(), x, target="ethos-u85-256", min_sqnr=48, fixes=True)
    best = result.fixes[0]
    assert (result.status, best.summary, best.status) == ("degraded", "clamp earlier", "delegated")
    assert best.cycles == result.estimates.cycles


def encoding(layer, x):
    steps = torch.ones(1, 8, dtype=torch.bool).cumsum(1, dtype=torch.float32)
    return layer(x) + layer((10**-steps).tan())


def normed():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    layer.parametrizations.weight.original1.data += 0.1
    return nn.Sequential(layer)


@only_on((1, 6))
@pytest.mark.parametrize(
    ("build", "target"),
    [(lambda: Calls(nn.Linear(8, 8), encoding), "ethos-u55-128"), (normed, "cortex-m55")],
)
def test_what_depends_on_no_input_is_folded(check, build, target):
    model, x = build().eval(), torch.randn(1, 8)
    (fix,) = [
        fix
        for fix in check(model, x, target=target, fixes=True).fixes
        if fix.helps and fix.kind == "rewrite"
    ]
    assert (fix.strategy, fix.status) == ("constants", "delegated")
    assert fix.module or fix.source
    folded = pasted(fix, model=model, inputs=x)["model"]
    torch.testing.assert_close(folded(x), model(x))
    assert check(folded, x, target=target).status == "delegated"


@only_on((1, 6))
def test_a_costly_op_gets_a_cheaper_form(check):
    model = Calls(nn.Conv2d(8, 8, 1), lambda conv, x: -conv(x))
    x = torch.randn(1, 8, 8, 8)
    result = check(model.eval(), x, layout="channels_last", max_cycles=1, fixes=True)
    (cheaper, *_) = [fix for fix in result.fixes if fix.definitions]
    assert cheaper.cycles < 0.9 * result.estimates.cycles
    module = pasted(cheaper, model=model, inputs=(x,))["module"]
    torch.testing.assert_close(module(x), model(x))


@pytest.mark.plumbing
def test_an_upsampled_output_is_held_once_on_the_npu(check):
    model = Calls(nn.Conv2d(4, 16, 1), lambda conv, x: F.interpolate(conv(x), 30, mode="bilinear"))
    result = check(model.eval(), torch.randn(1, 4, 4, 4), fixes=True)
    (fix,) = [fix for fix in result.fixes if "fixed matrices" in fix.summary]
    assert fix.status == "delegated"
    assert fix.figures["sram_bytes"] < 1.5 * 16 * 30 * 30
