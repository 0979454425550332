"""Mistakes that are named before the slow part starts."""

import sys

import pytest
import torch
from torch import nn

from pytest_delegation import DelegationSetupError, EthosU
from support import only_on
from tiny_models import Conv, image

U55 = "ethos-u55-128"


@pytest.fixture
def refused(start_check):
    def refused(message, model=None, inputs=None, **options):
        with pytest.raises(DelegationSetupError, match=message):
            start_check(model or Conv(), image() if inputs is None else inputs, **options)

    return refused


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (image().double(), "input 0 has dtype float64, and the model needs float32"),
        (image().double().numpy(), "has dtype float64"),
        (image().to(torch.uint8), "has dtype uint8"),
        (image(batch=0), r"input 0 is empty: its shape is \(0, 3, 6, 8\)"),
        (image() * torch.nan, "holds NaN"),
        (image().to_sparse(), "not a dense CPU tensor"),
        ((image(), image()), "do not fit Conv.forward"),
        (("text",), "holds no tensor"),
    ],
)
def test_bad_example(refused, inputs, message):
    refused(message, inputs=inputs)


@pytest.mark.filterwarnings("ignore")
def test_traced_module(refused):
    refused("pass the module that it was made from", torch.jit.trace(Conv(), image()))


def test_a_size_that_no_target_holds(refused):
    # Expanded tensors take no memory, until a check copies them.
    huge = torch.zeros(()).expand(1, 3, 100_000, 100_000)
    for target in (U55, "xnnpack"):
        refused(r"30,000,000,000 elements.*\(1, 3, 100000, 100000\)", inputs=huge, target=target)
    model = Conv()
    model.head = nn.Linear(1, 1)
    model.head.weight = nn.Parameter(torch.zeros(()).expand(20_000, 20_000))
    refused(r"limit: 250,000,000.*head\.weight, with 400,000,000", model)


def test_float_indices(refused):
    refused("the model needs int64", nn.Embedding(4, 2), torch.ones(1, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantizer": object()}, "quantizer must be a function"),
        ({"quantizer": print, "quantize": False}, "leaves quantizer unused"),
        ({"strict": "yes"}, "strict must be True or False"),
        ({"transform_passes": print}, "must be a list of passes"),
        ({"kwargs": [1]}, "kwargs must be a dict"),
    ],
)
def test_bad_recipe(refused, options, message):
    refused(message, **options)


@pytest.mark.parametrize(
    ("board", "message"),
    [
        ({"system_config": "Ethos_U55_High_End"}, "Did you mean 'Ethos_U55_High_End_Embedded'"),
        ({"memory_mode": "shared_sram"}, "Did you mean 'Shared_Sram'"),
        ({"system_config": "Ethos_U85_SYS_DRAM_Mid"}, "is for an Ethos-U85"),
        ({"config_ini": "nowhere.ini"}, "nowhere.ini does not exist"),
        ({"extra_flags": ["--optimize=Size"]}, "unrecognized arguments: --optimize=Size"),
    ],
)
def test_bad_board(refused, board, message):
    refused(message, target=EthosU(U55, **board))


@pytest.mark.parametrize(
    ("text", "board", "message"),
    [
        (
            "[System_Config.Base_U65]\n[System_Config.Mine]\ninherit=System_Config.Base_U65\n"
            "[Memory_Mode.Shared_Sram]",
            {"system_config": "Mine"},
            "is for an Ethos-U65",
        ),
        ("[System_Config.Mine]\n[Memory_Mode.Shared_Sram]", {}, "Give system_config"),
    ],
)
def test_bad_vela_ini(refused, tmp_path, text, board, message):
    (tmp_path / "board.ini").write_text(text)
    refused(message, target=EthosU(U55, config_ini=tmp_path / "board.ini", **board))


@pytest.mark.parametrize(
    ("module", "tool"),
    [("ethosu.vela.vela", "Vela"), ("tosa_reference_model", "tosa-tools")],
)
def test_missing_tool(refused, monkeypatch, module, tool):
    monkeypatch.setitem(sys.modules, module, None)
    refused(f"{tool}.* is missing.*pip install .*ethos-u", numerics="off")


@pytest.mark.real
@only_on((1, 1))
def test_u65_needs_a_later_release(refused):
    refused("ethos-u65-256 needs ExecuTorch 1.2 or later", target="ethos-u65-256")


@pytest.mark.real
@only_on((1, 2))
def test_u65_needs_a_system_config(refused):
    refused('system_config="Ethos_U65_High_End"', target="ethos-u65-256")
