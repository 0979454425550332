"""Each known fault of Vela is found, named and placed, and the fix that is printed mends it."""

import re
from importlib.metadata import version

import numpy as np
import pytest
import torch

from pasting import load, pasted
from pytest_delegation import EthosU
from support import ROOT, describe_failure, only_on, replay
from tiny_models import sixteen_bits

SOURCE = """\
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([{layers}])

    def forward(self, x):
        return {returned}

# How Vela splits weights depends on how well they compress.
torch.manual_seed(2)
model = Model().eval()
"""

# By its name: the NPU, the input's shape, the layers, what the model returns, and the op to blame.
FAULTS = {
    "an elementwise op reads one row of a sliced batch": (
        *("u85-256", (1, 4, 3, 2, 5), ""),
        *("(y := x[:, :, 1].reshape(4, 1, 2, 5)) * y", "mul"),
    ),
    "a reduction loses the slice before it": (
        *("u55-128", (1, 16), "nn.Linear(16, 10)"),
        *("self.layers[0](x)[:, 4:].softmax(-1)", "softmax"),
    ),
    "a reduction loses its place in the cat after it": (
        *("u55-128", (1, 8, 5, 6), ""),
        *("torch.cat([x.mean(1, True), x.amax(1, True)], 1)", "amax"),
    ),
    "a rescale loses its place in a slice, cat or pad": (
        *("u65-256", (1, 8, 5, 6), ""),
        *("torch.cat([x, x.maximum(x.sigmoid())], 1)", "maximum"),
    ),
    "a convolution or pool of a slice loses its padding": (
        *("u85-256", (1, 3, 12, 12), "nn.Conv2d(3, 4, 3, stride=4, padding=1)"),
        *("self.layers[0](x)", "conv2d"),
    ),
    "a transposed convolution loses the slice before it": (
        *("u85-256", (1, 3, 4, 8), "nn.ConvTranspose2d(3, 4, 2, stride=2)"),
        *("self.layers[0](x[..., 2:6])", "conv_transpose2d"),
    ),
    "a convolution with a stride over 3 loses its sums": (
        *("u85-512", (1, 5, 5), "nn.Conv1d(5, 40, 3, stride=4, padding=1)"),
        *("self.layers[0](x.softmax(2).minimum(x))", "conv1d"),
    ),
    "a convolution that is transposed into a cat lacks weights": (
        *("u85-128", (1, 12, 33, 16), "nn.Conv2d(12, 12, 1, (1, 3), groups=12)"),
        *("torch.cat([self.layers[0](x).tanh(), x], 3)", "conv2d"),
    ),
    "a tensor that is reshaped for a reduction gets too little memory": (
        *("u85-256", (4, 2), ""),
        *("x.mean(1).amin(0, True)", "mean"),
    ),
    "an abs loses its place in the cat or pad after it": (
        *("u85-128", (1, 1, 8, 8), "nn.AvgPool2d(3, 1, 1)"),
        *("self.layers[0]((x * x.sigmoid()).abs())", "abs"),
    ),
    "two 16-bit tables in a row overwrite each other": (
        *("u85-256", (1, 8, 16), ""),
        *("(x.tanh() * x).sigmoid()", "tanh"),
    ),
    "an activation gives the shape of its batch to the op before it": (
        *("u55-128", (4, 20, 7, 8), ""),
        *("x.permute(0, 3, 2, 1).relu()", "permute"),
    ),
    "amin or where takes its shape from a reshape beside it": (
        *("u55-128", (4, 5), ""),
        *("x.amin(1)", "amin"),
    ),
    "an output that a transpose also reads is dropped": (
        *("u55-128", (1, 3, 4, 5), "nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 3)"),
        *("(y := self.layers[0](x)), self.layers[1](y)", "conv2d"),
    ),
    "a table that follows a transpose is loaded past the end of the NPU's RAM": (
        *("u55-32", (1, 3, 4, 5), "nn.Conv2d(3, 4, 1)"),
        *("self.layers[0](x).sigmoid()", "sigmoid"),
    ),
}


OF_VELA_5_0 = {
    "a 16-bit sum gets accumulators with which the NPU gives zeros": ("x.sum(-1)", "sum"),
    "a copy of one row by its index lacks its count of rows": (
        "x.index_copy(1, row, x[:, :1] * 2)",
        "index_put",
    ),
}


@pytest.mark.parametrize("name", OF_VELA_5_0)
@only_on((1, 6))
def test_a_rule_of_the_hardware_that_vela_5_0_breaks(check, tmp_path, name):
    """The tox environment vela50 has that release. With any other, the same models pass."""
    returned, op = OF_VELA_5_0[name]
    source = SOURCE.format(layers="", returned=returned).replace("(self, x)", "(self, x, row)")
    inputs = torch.randn(1, 4, 16), torch.tensor([2], dtype=torch.int64)
    options = {"target": "ethos-u85-256", "quantizer": sixteen_bits if op == "sum" else None}
    result = check(load(source, tmp_path).model, inputs, **options)
    if not version("ethos-u-vela").startswith("5.0."):
        assert result.program_run.matches
        return
    fault = result.compiler_fault
    assert (result.program_run.matches, fault.known_as, op in fault.op) == (False, name, True)
    assert "pip install ethos-u-vela==5.1.0" in describe_failure(result)


def options_for(name):
    # Vela splits the weights only where it has to buffer them.
    memory_mode = "Shared_Sram" if "sums" in name else None
    board = EthosU(f"ethos-{FAULTS[name][0]}", memory_mode=memory_mode)
    return {"target": board, "quantizer": sixteen_bits if "16-bit" in name else None}


def test_the_manual_lists_them_all():
    page = (ROOT / "docs/reference/commands.md").read_text().partition("## Known faults of Vela")[2]
    listed = re.findall(r"^\| (An? .*?|Two .*?|`amin.*?) \|", page, re.MULTILINE)
    names = [*FAULTS, *OF_VELA_5_0]
    assert {name.replace("`", "").lower() for name in listed} == set(map(str.lower, names))


# ExecuTorch 1.1 comes with the older Vela, and writes other graphs.
ON_ITS_RELEASE = {name: only_on((1, 1) if "its batch" in name else (1, 6)) for name in FAULTS}
# The faults share their barriers, so the search of a few is enough for CI.
MENDED_IN_CI = ("its batch", "past the end", "one row")


@pytest.mark.parametrize("name", [pytest.param(k, marks=v) for k, v in ON_ITS_RELEASE.items()])
def test_a_known_fault(check, tmp_path, name):
    shape, layers, returned, op = FAULTS[name][1:]
    model = load(SOURCE.format(layers=layers, returned=returned), tmp_path).model
    assert_found(check(model, torch.randn(shape), **options_for(name)), name, returned, op)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=[mark, *[pytest.mark.slow] * all(part not in name for part in MENDED_IN_CI)]
        )
        for name, mark in ON_ITS_RELEASE.items()
    ],
)
def test_a_known_fault_is_mended(check, tmp_path, name):
    find_and_mend(check, tmp_path, name, *FAULTS[name][1:], **options_for(name))


@only_on((1, 6))
def test_a_difference_of_two_slices(check, tmp_path):
    """Adding zero is no barrier here, since a sum loses its slice in the same way."""
    name = "a rescale loses its place in a slice, cat or pad"
    returned = "(y := self.layers[0](x))[..., 1:] - y[..., :-1]"
    find_and_mend(check, tmp_path, name, (1, 2, 6, 6), "nn.Conv2d(2, 2, 1)", returned, "sub")


@only_on((1, 6))
def test_a_layer_without_a_line_is_blamed_by_its_name(check):
    model = torch.nn.Sequential(Squares(), torch.nn.Conv2d(3, 4, 3, stride=4, padding=1))
    fault = check(model.eval(), torch.randn(1, 3, 12, 12), target="ethos-u85-256").compiler_fault
    assert (fault.op, fault.module, fault.source) == ("conv2d", "1", None)


class Squares(torch.nn.Module):
    def forward(self, x):
        return x * x


def assert_found(result, name, returned, op):
    assert result.status == ("error" if "RAM" in name else "mismatch")
    fault, text = result.compiler_fault, describe_failure(result)
    assert (fault.known_as, fault.op, fault.source_line) == (name, op, f"return {returned}")
    assert f"A known fault of Vela: {name}." in text
    lacking = "5.1.0" if "a rescale" in name else "5.2.0" if "its batch" in name else None
    assert fault.absent_from == (lacking and f"ethos-u-vela=={lacking}")
    assert (f"pip install ethos-u-vela=={lacking}" in text) == bool(lacking)


def find_and_mend(check, tmp_path, name, shape, layers, returned, op, **options):
    source, x = SOURCE.format(layers=layers, returned=returned), torch.randn(shape)
    model = load(source, tmp_path).model
    result = check(model, x, fixes=True, **options)
    assert_found(result, name, returned, op)

    text = describe_failure(result)
    assert "Tried, and it passes" in text or "Tried together, and it passes" in text
    mended = load(pasted(text, source), tmp_path).model
    mended.load_state_dict(model.state_dict())
    again = check(mended, x, **options)
    assert (again.status, again.program_run.matches) == ("delegated", True)


@only_on((1, 6))
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("a reduction loses the slice before it", "output 0 of the graph is up to {} steps off"),
        (
            "an output that a transpose also reads is dropped",
            "the graph has 2 outputs, and Vela gives 1",
        ),
    ],
)
def test_the_artifacts_replay_it_with_vela_alone(check, tmp_path, name, words):
    npu, shape, layers, returned, _ = FAULTS[name]
    model = load(SOURCE.format(layers=layers, returned=returned), tmp_path).model
    result = check(model, torch.randn(shape), target=f"ethos-{npu}", artifacts=tmp_path / "case")
    replayed = replay(tmp_path / "case")
    assert words.format(result.program_run and result.program_run.max_steps) in replayed.stderr
    if result.program_run:
        saved = np.load(tmp_path / "case/wrong_call.npz")
        assert saved.files == ["input_0", "expected_0", "actual_0"]
    assert "NPU_OP_" in (tmp_path / "case/commands.txt").read_text()
