"""`pytest-delegation mend` and `--delegation-mend`, from the user's model to the script's use."""

import json
import runpy
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support import only_on

pytestmark = pytest.mark.plumbing

U55 = ("--target", "ethos-u55-128")
MODELS = """\
import torch
import torch.nn.functional as F
from torch import nn

class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, x):
        y = F.softshrink(self.conv(x), 0.1).flatten(2)
        return torch.cat([y[:, :2] * 300, y[:, 2:].sigmoid()], 1)

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 8), nn.Linear(8, 4)

    def forward(self, ids):
        return self.head(self.words(ids))

def detector(): return Detector().eval(), torch.randn(1, 3, 16, 16)
def tagger(): return Tagger().eval(), torch.tensor([[1, 5, 2]])
def conv(): return nn.Conv2d(3, 4, 3).eval(), torch.randn(1, 3, 16, 16)
def sorts():
    class Sorts(nn.Linear):
        def forward(self, x): return super().forward(x).sort().values
    return Sorts(4, 4).eval(), torch.randn(1, 4)
def flattens():
    class Flattens(nn.Conv2d):
        def forward(self, x): return super().forward(x).view(1, -1)
    return Flattens(3, 4, 3).eval(), torch.randn(1, 8, 8, 3).permute(0, 3, 1, 2)
def untraceable():
    class Logs(nn.Linear):
        def forward(self, x):
            __import__("os").getpid()
            return super().forward(x)
    return Logs(4, 4).eval(), torch.randn(1, 4)
def normed():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(16, 8))
    layer.parametrizations.weight.original1.data += 0.1
    return nn.Sequential(layer).eval(), torch.randn(1, 16)
"""


@pytest.fixture
def mend(shell):
    def mend(*arguments):
        done = shell("mend", "--out=ship.py", "--json=r.json", *arguments)
        cases = json.loads(Path("r.json").read_text())["cases"] if Path("r.json").exists() else []
        return SimpleNamespace(**vars(done), case=next(iter(cases), None))

    return mend


def script(path="ship.py"):
    """It is run where this package cannot be imported."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in sys.modules if name.startswith("pytest_delegation")]:
            patch.setitem(sys.modules, name, None)
        return SimpleNamespace(**runpy.run_path(str(path)))


@pytest.mark.essential
def test_a_cpu_op_lost_accuracy_and_a_budget_are_mended_in_turn(mend, check):
    done = mend("models.py:detector", *U55, "--max-ram=20000", "--bundle=firmware")
    assert (done.status, done.case["status"]) == (0, "delegated"), done.out + done.err
    assert done.case["memory"]["ram_bytes"] <= 20000
    first, second, third = (each["summary"] for each in done.case["script"]["changes"])
    assert first == "softshrink as a clamp"
    assert second.startswith("return the parts of output 0 apart")
    assert third.startswith("integer inputs and outputs")
    assert "passes with this export script" in done.out
    assert (Path("firmware") / done.case["bundle"] / "model.pte").exists()
    header = Path("ship.py").read_text().partition("\nimport ")[0]
    assert "output 0 comes in 2 parts" in header
    assert "input 0: int8 (1, 3, 16, 16)" in header

    # The model is trained again, and the same script is used in a test.
    ship, (model, example) = script(), import_module("models").detector()
    model.conv.weight.data += 0.05 * torch.randn_like(model.conv.weight)
    weights = model.conv.weight.clone()
    module, inputs = ship.mend(model, example)
    torch.testing.assert_close(torch.cat(module(*inputs), 1), model(example))
    lower = partial(ship.lower, calibration=torch.randn(4, 3, 16, 16).numpy())
    result = check(module, inputs, lower=lower, layout="step_slice", max_ram=20000)
    assert (result.status, result.accuracy.samples) == ("delegated", 4)
    assert torch.equal(model.conv.weight, weights)


@pytest.mark.real
def test_what_remains_is_said_and_fails(mend):
    done = mend("models.py:sorts", *U55)
    assert (done.status, done.case["script"]["status"]) == (1, "fallback")
    assert "What remains:\n      on the CPU: aten.sort" in done.out
    assert "DOES NOT PASS WITH IT YET. What remains:\n#   on the CPU" in Path("ship.py").read_text()


@pytest.mark.real
@pytest.mark.slow
def test_minimize_goes_on_from_a_pass(mend, check):
    done = mend("models.py:conv", *U55, "--minimize=ram")
    plain = check(*runpy.run_path("models.py")["conv"]())
    assert done.status == 0
    assert done.case["memory"]["ram_bytes"] < 0.6 * plain.memory.ram_bytes
    assert "Tried, the best first:" in done.out


@pytest.mark.real
@pytest.mark.slow
@only_on((1, 6))
def test_a_u55_gets_the_rows_of_an_embedding(mend):
    done = mend("models.py:tagger", *U55)
    assert done.status == 0, done.out
    ship, (model, ids) = script(), runpy.run_path("models.py")["tagger"]()
    module, inputs = ship.mend(model, ids)
    assert torch.equal(inputs[0], model.words(ids))
    assert torch.equal(module.meta["tables"][0], model.words.weight)
    assert ship.lower(module, inputs, calibration=[ids, ids + 1]).buffer


@pytest.mark.real
@pytest.mark.slow
@only_on((1, 6))
@pytest.mark.parametrize(
    ("model", "target"), [("normed", "cortex-m55"), ("conv", "cortex-m55"), ("conv", "xnnpack")]
)
def test_other_backends_get_a_script(mend, model, target):
    done = mend(f"models.py:{model}", "--target", target, "--minimize=ram")
    assert (done.status, done.case["target"]) == (0, target), done.out + done.err


@pytest.mark.real
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "change"),
    [("flattens", "contiguous inputs"), ("untraceable", "export with strict=False")],
)
def test_a_model_that_does_not_export_gets_other_settings(mend, model, change):
    done = mend(f"models.py:{model}", *U55)
    assert done.status == 0, done.out + done.err
    assert [each["summary"] for each in done.case["script"]["changes"]] == [change]


@pytest.mark.real
@pytest.mark.slow
def test_a_saved_program_is_mended(mend):
    model, example = runpy.run_path("models.py")["detector"]()
    torch.export.save(torch.export.export(model, (example,)), "model.pt2")
    assert mend("model.pt2", *U55).status == 0


@pytest.mark.real
def test_the_flag_writes_one_script_for_all_layouts_of_a_failing_test(run, pytester):
    code = """
    @marked("ethos-u55-128", layouts=["given", "crop_slice"])
    def test_shrinks(delegation):
        class Local(nn.Linear):
            def forward(self, x, *, gain):
                return nn.functional.softshrink(super().forward(x), 0.1) * gain
        delegation.check(Local(4, 4).eval(), torch.randn(1, 4), kwargs={"gain": torch.rand(1, 4)})

    @once
    @pytest.mark.xfail
    def test_expected(delegation):
        delegation.check(Sorts(), image())
    """
    done = run(code, "--delegation-mend=scripts", "--import-mode=importlib")
    done.result.assert_outcomes(failed=2, xfailed=1)
    (file,) = (pytester.path / "scripts").iterdir()
    assert file.stem.isidentifier()
    scripts = [case["script"] for case in done.cases if "test_shrinks" in case["nodeid"]]
    assert [(each["path"], each["status"]) for each in scripts] == [(str(file), "delegated")] * 2
    assert "is a tuple that ends with gain" in " ".join(done.output.split())


def test_the_flag_says_why_there_is_no_script(run):
    code = """
    from stateful import Captioner
    @marked("ethos-u55-128", layouts=["given"], max_cycles=1)
    def test_parts(delegation):
        methods = {"encode": image(), "decode": (torch.ones(1, 8), torch.ones(1, 16))}
        delegation.check(Captioner().eval(), methods=methods)
    """
    done = run(code, "--delegation-mend=scripts")
    done.result.assert_outcomes(failed=1)
    assert "No export script can be written for a program with several methods" in done.output


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (("--target", "ethos-u55-*"), "A script is for one target"),
        ((*U55, "--out=ship.txt"), "--out needs the name of a Python file"),
        ((*U55, "--out=models.py"), "models.py is no script that mend wrote"),
        ((*U55, "--minimize=flash"), "ram"),
        ((*U55, "--fixes=off"), "Drop --fixes off"),
        (("--target=xnnpack", "--minimize=cycles"), "needs estimates"),
        ((), "mend needs a target"),
    ],
)
def test_misuse_is_refused_before_export(mend, arguments, error):
    done = mend("models.py:conv", *arguments)
    assert (done.status, Path("ship.py").exists()) == (2, False)
    assert error in done.err
    assert Path("models.py").read_text() == MODELS
