"""How a rewrite is written into the user's source. Nothing is lowered."""

import linecache
import os
import random
import sys
from pathlib import Path

import pytest
import torch

from pasting import load, with_pastes
from pytest_delegation.diagnose.ops import ops_of
from pytest_delegation.diagnose.source.edits import Edits
from pytest_delegation.diagnose.source.paste import Pastes
from pytest_delegation.diagnose.source.tracing import Tracer
from pytest_delegation.execute.graphs.exported import as_module
from pytest_delegation.model.example import Inputs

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


def ops_in(model, x, strict=True):
    return ops_of(as_module(torch.export.export(model, (x,), strict=strict)).graph)


def first_edits(model, x, ops, wanted):
    """The first edit of each wanted op, as the search would choose them."""
    edits, chosen = Edits(ops, model, Tracer([(model, Inputs.of(x))])), []
    for op in filter(wanted, ops):
        taken = {each for edit in chosen for each in edit.ops}
        chosen += [edit for edit in edits.of(op) if taken.isdisjoint(edit.ops)][:1]
    return chosen


@pytest.fixture
def pastes(tmp_path):
    def pastes(body, *names, imports="", blocks="Block(nn.ReLU())", then=lambda: None, strict=True):
        body = body.replace("\n", "\n        ")
        model = load(SOURCE.format(imports=imports, body=body, blocks=blocks), tmp_path).model
        x = torch.randn(1, 2, 8, 8)
        ops = ops_in(model, x, strict)
        then()
        return Pastes(Path.cwd()).of(first_edits(model, x, ops, lambda op: op.name in names))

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
        (
            "return x.sin().relu() if x.ndim == 3 else x.relu()",
            "return x.sin().relu() if x.ndim == 3 else x.clamp(min=0)",
        ),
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
        "kept = x = x.sin()\nx = x.relu_()\nreturn x + kept",
    ],
)
def test_a_line_is_not_edited_where_that_is_in_doubt(pastes, written):
    (paste,) = pastes(written, "relu")
    assert paste.replaces is None
    assert paste.goes.startswith("Call this in place of relu")


def test_a_file_that_has_changed_since_the_export_is_not_quoted(pastes, tmp_path):
    def edit():
        (file,) = tmp_path.glob("*.py")
        file.write_text(file.read_text().replace("x.relu()", "(x * 100).relu()"))
        linecache.checkcache()

    (paste,) = pastes("return x.relu()", "relu", then=edit)
    assert paste.replaces is None


@pytest.mark.parametrize("strict", [True, False])
def test_an_attribute_and_a_special_function_are_edited_too(pastes, strict):
    (paste,) = pastes("return torch.special.expit(x).mT", "mT", "special_expit", strict=strict)
    assert paste.code == "return x.sigmoid().transpose(-2, -1)"


def test_a_layer_that_must_write_in_place_is_left_alone(pastes):
    body = "x = x.sin()\nself.act(x)\nreturn x"
    (paste,) = pastes(body, "relu", blocks="Block(nn.ReLU(inplace=True))")
    assert "It writes nothing in place, so use its result" in paste.goes


def test_a_layer_that_is_given_more_than_its_input_is_not_replaced(pastes):
    body = "layer = self.act\nreturn layer(x, output_size=(24, 24))"
    (paste,) = pastes(body, "conv_transpose2d", blocks="Block(nn.ConvTranspose2d(2, 2, 3, 3))")
    assert paste.goes.startswith("Call this in place of")


def test_a_line_of_a_module_that_did_not_run_is_left_alone(pastes):
    blocks = "Block(nn.ReLU())).eval()\nmodel[0].for_training = (Block(nn.Tanh())"
    (paste,) = pastes("return self.act(x)", "relu", blocks=blocks)
    assert paste.replaces is None


def test_calls_that_need_different_code_get_one_function_that_chooses(pastes):
    body = "return [torch.nn.functional.avg_pool2d(x, k) for k in (2, 4, 6)]"
    (paste,) = pastes(body, "avg_pool2d")
    assert paste.code == "return [avg_pool2d_rewritten(x, k) for k in (2, 4, 6)]"
    assert paste.definitions[-1] == (
        "def avg_pool2d_rewritten(x, k):\n"
        "    if k == 4:\n        return F.avg_pool2d(F.avg_pool2d(x, 2, 2), 2, 2)\n"
        "    if k == 6:\n        return F.avg_pool2d(F.avg_pool2d(x, 3, 3), 2, 2)\n"
        "    return torch.nn.functional.avg_pool2d(x, k)"
    )


def test_the_name_of_an_earlier_fix_is_not_used_again(pastes):
    (paste,) = pastes("return x.sin().square()", "square", imports="def square_as_product(): ...")
    assert paste.code == "return square_as_product_2(x.sin())"


PACKAGE = """\
import torch.nn.functional as F
from torch import Tensor, nn

GAIN = 2

class Pooling(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        "Like torchvision's ASPPPooling."
        size = x.shape[-2:]
        return F.interpolate(super().forward(x), size=size, mode="bicubic") * GAIN
"""
USES_PACKAGE = """\
import torch
from torch import nn
from a_package import Pooling as Head
import json as F

model = nn.Sequential(Head(nn.MaxPool2d(2)), nn.MaxPool2d(2), Head(nn.MaxPool2d(2))).eval()
"""


def test_an_installed_package_gets_a_subclass_in_the_users_file(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "a_package.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "a_package", raising=False)
    model, x = load(USES_PACKAGE, tmp_path).model, torch.randn(1, 2, 8, 8)
    edits = first_edits(model, x, ops_in(model, x), lambda op: "bicubic" in op.name)
    (paste,) = Pastes(tmp_path).of(edits)
    assert paste.replaces is None
    assert paste.code.startswith("class MendedPooling(Pooling):")
    mended = load(with_pastes(USES_PACKAGE, [paste]), tmp_path).model
    torch.testing.assert_close(mended(x), model(x))
    assert not [op for op in ops_in(mended, x) if "bicubic" in op.name]


FAMILY = """\
import torch
import torch.nn.functional as F
from torch import nn

SHARED = {shared}

def helper(x, size):
    return {helper}

class Base(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 1)
        self.act = act

    def activate(self, x):
        return self.act(x)

    def forward(self, x):
        {base}

class Child(Base):
    def __init__(self, act):
        super().__init__(nn.Mish())
        self.act = act

    def forward(self, x):
        {child}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([{blocks}])

    def forward(self, x):
        found = []
        for n, block in enumerate(self.blocks):
            x = {step}
            found.append({extra})
        return x, found

torch.manual_seed(0)
model = Model().eval()
"""
LAYERS = (
    *("nn.Mish()", "nn.Identity()", "nn.PReLU(2)", "nn.Tanh()", "nn.ReLU(inplace=True)"),
    *("nn.Upsample(scale_factor=1.25, mode='bicubic')", "nn.Softshrink(0.1)", "SHARED"),
)
PARTS = {
    "shared": LAYERS[:-1],
    "helper": (
        "F.interpolate(x, size=size, mode='bicubic')",
        "x.tril(size - 6).square()",
        "sum(F.avg_pool2d(x, k).mean() for k in (2, 4, size))",
        "x[..., 1::size].swapaxes(1, 3)",
    ),
    "base": (
        "return self.act(self.conv(x))",
        "return self.activate(self.conv(x))",
        "for _ in range(2):\n            x = self.act(self.conv(x))\n        return x",
        "y = self.conv(x)\n        return self.act(y).mean() + y",
    ),
    "child": (
        "return super().forward(x)",
        "return Base.forward(self, x.square())",
        "return self.activate(self.conv(x) + 1)",
        "return F.mish(self.conv(x))",
    ),
    "step": ("block(x)", "block(x)[..., 1:, :]", "block.activate(block(x) * 1)"),
    "extra": ("helper(x, 4)", "helper(x, 4 + n)", "[helper(x, size) for size in (4, 5)]"),
}


# For a sweep, set FAMILIES to a larger number.
@pytest.mark.plumbing
@pytest.mark.parametrize("seed", range(int(os.environ.get("FAMILIES", "20"))))
def test_pasted_fixes_change_no_output_and_replace_the_ops_that_they_name(tmp_path, seed):
    pick = random.Random(seed).choice
    blocks = ", ".join(f"{pick(('Base', 'Child'))}({pick(LAYERS)})" for _ in range(3))
    source = FAMILY.format(blocks=blocks, **{name: pick(each) for name, each in PARTS.items()})
    # Export takes equal code on equal lines for that of the first file that had it.
    source = source.replace("SHARED = ", "\n" * seed + "SHARED = ")
    model, x, strict = load(source, tmp_path).model, torch.randn(1, 2, 9, 8), pick((True, False))
    ops = ops_in(model, x, strict)
    edits = first_edits(model, x, ops, lambda op: True)
    placed = [edit for edit in edits if edit.call or edit.layer]
    # Only an op whose write is read by another name has to be left to the user.
    left_over = [edit.ops[0] for edit in edits if edit not in placed]
    assert [op.name for op in left_over if not op.writes_in_place] == [], source

    mended_source = with_pastes(source, Pastes(tmp_path).of(placed))
    mended = load(mended_source, tmp_path).model
    torch.testing.assert_close(mended(x), model(x), rtol=1e-4, atol=1e-4, msg=mended_source)
    left = [op.name for op in ops_in(mended, x, strict)]
    untouched = [op.name for op in ops if all(op not in edit.ops for edit in placed)]
    for name in ("mish", "prelu", "relu", "softshrink", "square", "swapaxes", "upsample_bicubic2d"):
        assert left.count(name) == untouched.count(name), mended_source
