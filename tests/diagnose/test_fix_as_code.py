"""How a rewrite is written into the user's source. Nothing is lowered."""

import linecache
from pathlib import Path

import pytest
import torch

from pasting import load
from pytest_delegation.diagnose.fixes.edits import Edits
from pytest_delegation.diagnose.fixes.paste import Pastes
from pytest_delegation.diagnose.ops import ops_of
from pytest_delegation.graphs.exported import as_module

pytestmark = pytest.mark.real

SOURCE = """\
import torch
from torch import nn
{imports}

class Block(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act = act
        self.pools = nn.ModuleList([nn.AvgPool2d(4)])

    def forward(self, x):
        {body}

model = nn.Sequential({blocks}).eval()
"""


@pytest.fixture
def pastes(tmp_path):
    def pastes(body, *names, imports="", blocks="Block(nn.ReLU())", then=lambda: None, strict=True):
        body = body.replace("\n", "\n        ")
        model = load(SOURCE.format(imports=imports, body=body, blocks=blocks), tmp_path).model
        program = torch.export.export(model, (torch.randn(1, 2, 8, 8),), strict=strict)
        then()
        ops = ops_of(as_module(program).graph)
        edits = Edits(ops, model)
        chosen = dict.fromkeys(next(edits.of(op)) for op in ops if op.name in names)
        return Pastes(Path.cwd()).of(list(chosen))

    return pastes


@pytest.mark.parametrize(
    ("written", "mended"),
    [
        ("return torch.relu(x + 1)", "return (x + 1).clamp(min=0)"),
        ("return (x + 1).relu() * 2", "return (x + 1).clamp(min=0) * 2"),
        ("return nn.functional.relu(input=x)", "return x.clamp(min=0)"),
        ("return self.act(x[0])  # größe", "return x[0].clamp(min=0)  # größe"),
        ('ä = {"ü": x.relu()}["ü"]; return ä', 'ä = {"ü": x.clamp(min=0)}["ü"]; return ä'),
        ("return 1 / x.square()", "return 1 / (x * x)"),
        ("return x.sin().square()", "return square_as_product(x.sin())"),
        ("return x.relu().sin().relu()", "return x.clamp(min=0).sin().clamp(min=0)"),
        ("return torch.relu(\n    x.sin()\n) + 1", "return x.sin().clamp(min=0) + 1"),
        ("x = x.sin()\nx = x.relu_()\nreturn x", "x = x.clamp(min=0)"),
    ],
)
def test_the_users_line_is_edited(pastes, written, mended):
    (paste,) = pastes(written, "relu", "square")
    assert paste.code == mended
    assert paste.replaces in written


@pytest.mark.parametrize("strict", [True, False])
def test_a_layer_in_a_list_is_found_and_the_import_is_added(pastes, strict):
    (paste,) = pastes("return self.pools[0](x)", "avg_pool2d", strict=strict)
    assert paste.code == "return F.avg_pool2d(F.avg_pool2d(x, 2, 2), 2, 2)"
    assert paste.definitions == ("import torch.nn.functional as F",)


@pytest.mark.parametrize("imports", ["import json as F", "B, T, F = 1, 2, 3"])
def test_another_meaning_of_f_is_left_alone(pastes, imports):
    (paste,) = pastes("return self.pools[0](x)", "avg_pool2d", imports=imports)
    assert paste.code.startswith("return torch.nn.functional.avg_pool2d(")
    assert paste.definitions == ()


def test_a_line_that_two_blocks_run_is_shown_once(pastes):
    (paste,) = pastes("return self.act(x)", "relu", blocks="Block(nn.ReLU()), Block(nn.ReLU())")
    assert paste.code == "return x.clamp(min=0)"


@pytest.mark.parametrize("other", ["nn.Identity()", "nn.Tanh()"])
def test_a_line_that_also_calls_another_layer_is_left_alone(pastes, other):
    (paste,) = pastes("return self.act(x)", "relu", blocks=f"Block(nn.ReLU()), Block({other})")
    assert paste.replaces is None
    assert paste.code.endswith("\nmodel.get_submodule('0.act').__class__ = ReluAsClamp")


@pytest.mark.parametrize(
    "written",
    [
        "x = x.sin()\nx.relu_()\nreturn x",
        "x = x.sin()\ny = x.relu_()\nreturn x + y",
        "return torch.relu(*[x])",
        "act = torch.relu\nreturn act(x)",
        "return x.relu() if x.ndim == 4 else x.sin().relu()",
    ],
)
def test_a_line_is_not_edited_where_that_is_in_doubt(pastes, written):
    (paste,) = pastes(written, "relu")
    assert paste.replaces is None
    assert paste.code.startswith("# Call this in place of relu.")


def test_a_file_that_has_changed_since_the_export_is_not_quoted(pastes, tmp_path):
    def edit():
        (file,) = tmp_path.glob("*.py")
        file.write_text(file.read_text().replace("x.relu()", "(x * 100).relu()"))
        linecache.checkcache()

    (paste,) = pastes("return x.relu()", "relu", then=edit)
    assert paste.replaces is None
