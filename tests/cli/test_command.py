"""`pytest-delegation check`: on ready findings, but for the tests marked `real`."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch

import ready_findings
from support import ROOT
from tiny_models import Conv, Sorts, image

pytestmark = pytest.mark.plumbing

U55 = "ethos-u55-128"
ONCE = ("--target", U55, "--layouts", "given")
MODELS = """\
from stateful import Captioner
from tiny_models import *
def good(): return Conv(), image()
def bad(): return Sorts(), (image(),)
def parts():
    return Captioner().eval(), {"encode": image(), "decode": (torch.ones(1, 8), torch.ones(1, 16))}
def pair(): return TwoInTwoOut(), (image(), image(channels=4))
def only_a_model(): return Conv()
def broken(): raise OSError("no\\nweights")
def exits(): raise SystemExit(0)
"""


@pytest.fixture
def command(shell):
    return partial(shell, "check")


def report():
    return json.loads(Path("r.json").read_text())


def test_cases_then_targets_then_failures(command, checked_cases):
    done = command(
        "models.py:bad", "--target", f"{U55},xnnpack", "--layouts=given,channels_last", "-v"
    )
    assert (done.status, done.err) == (1, "")
    assert done.out.splitlines()[:9] == [
        "fallback      ethos-u55-128  given",
        "fallback      ethos-u55-128  channels_last",
        "fallback      xnnpack  given",
        "fallback      xnnpack  channels_last",
        "",
        "Target         Status    Layouts       Cycles  NPU SRAM  NPU flash",
        "ethos-u55-128  fallback   2 of 2  1,500-2,000     1,024        512",
        "xnnpack        fallback   2 of 2            -         -          -",
        "Sizes are in bytes. Cycles are the NPU's, estimated. Ranges span the layouts.",
    ]
    assert done.out.count("Sorts is not fully delegated to ethos-u55-128") == 1
    assert "in models.py:bad on xnnpack: given, channels_last" in done.out


def test_a_pass_takes_one_line_for_each_target(command, checked_cases):
    lines = command("models.py:good", "--target", f"{U55},xnnpack").out.splitlines()
    assert [line.split()[:5] for line in lines if "delegated" in line] == [
        [U55, "delegated", "9", "of", "9"],
        ["xnnpack", "delegated", "8", "of", "8"],
    ]


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_has_gone_ends_the_command_quietly(unbuffered):
    stored = str(ROOT / "tests/stored/report-executorch-1.6.0.json")
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [sys.executable, "-m", "pytest_delegation", "diff", stored, stored],
        stdout=writing,
        stderr=subprocess.PIPE,
        env={**os.environ, "PYTHONUNBUFFERED": unbuffered},
    )
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_the_smallest_npu_that_passes(command, checked_cases, monkeypatch):
    passing = ready_findings.findings_for

    def by_size(model, case):
        findings, macs = passing(model, case), int(case.target.name.rpartition("-")[2])
        time = {"milliseconds": 640 / macs, "clock_mhz": 400}
        return replace(findings, estimates=replace(findings.estimates, **time))

    monkeypatch.setattr(ready_findings, "findings_for", by_size)
    options = ("--target=ethos-u85-128,ethos-u55-*", "--layouts=given", "--clock-mhz=400")
    lines = command("models.py:good", *options, "--max-ms=7.5").out.splitlines()
    (marked,) = [line.split() for line in lines if line.startswith("> ethos")]
    assert (marked[1:3], marked[-1]) == (["ethos-u55-128-400MHz", "delegated"], "5")
    assert "The time is Vela's estimate for the NPU alone, without the CPU's share." in lines
    assert "No NPU passes." in command("models.py:good", *options, "--max-ms=1").out


@pytest.mark.parametrize("model", ["arms.py", "arms.py:ModelUnderTest"])
def test_a_file_for_arms_compiler(command, checked_cases, model):
    Path("arms.py").write_text(f"{MODELS}ModelUnderTest = Conv().train()\nModelInputs = (image(),)")
    assert command(model, *ONCE).status == 0
    assert (checked_cases[0].model.name, checked_cases[0].model.module.training) == ("Conv", False)
    Path("arms.py").write_text(f"{MODELS}ModelUnderTest = Conv\nModelInputs = (image(),)")
    assert "must be an instance of torch.nn.Module" in command(model, *ONCE).err


def test_a_target_has_a_row_for_each_status(command, checked_cases):
    done = command("models.py:good", "--target", U55, "--max-cycles=1500")
    rows = [line.split()[1:6] for line in done.out.splitlines() if line.startswith(U55)]
    assert rows == [
        ["over_budget", "8", "of", "9", "2,000"],
        ["delegated", "1", "of", "9", "1,500"],
    ]
    assert done.status == 1


def test_ctrl_c_leaves_the_cases_so_far_and_a_partial_report(command, monkeypatch):
    def find(model, case):
        if case.layout == "contiguous":
            raise KeyboardInterrupt
        return ready_findings.findings_for(model, case)

    monkeypatch.setattr(ready_findings.SEAM, ready_findings.as_lookup(find))
    done = command("models.py:good", "--target", U55, "--json=r.json")
    assert (done.status, done.out.splitlines()[1].split()[:2]) == (130, [U55, "delegated"])
    assert "Delegation: partial" in done.out
    assert (report()["verdict"], len(report()["cases"])) == ("partial", 1)


def test_reports_of_a_pass_do_not_survive_a_misuse(command, checked_cases):
    files = ("--json=r.json", "--markdown=new/r.md", "--html=new/r.html")
    assert command("models.py:bad", *ONCE, "--allow", "aten.sort=1", *files).status == 0
    (case,) = report()["cases"]
    assert (case["nodeid"], case["outcome"]) == (f"models.py:bad[{U55}-given]", "passed")
    assert all("Delegation: passed" in file.read_text() for file in Path("new").iterdir())
    assert command("absent.pt2", *ONCE, *files).status == 2
    assert report()["verdict"] == "failed"
    assert all("Cannot read absent.pt2" in file.read_text() for file in Path("new").iterdir())


@pytest.mark.parametrize("slip", ["--max-sram=lots", "--no-such-option", "--html=models.py"])
def test_a_pass_does_not_survive_arguments_that_are_refused(command, checked_cases, slip):
    assert command("models.py:good", *ONCE, "--json", "r.json").status == 0
    assert command("models.py:good", slip, *ONCE, "--json", "r.json").status == 2
    assert report()["verdict"] == "partial"
    assert Path("models.py").read_text() == MODELS


def test_a_full_disk_under_one_report(command, checked_cases):
    done = command("models.py:bad", *ONCE, "--markdown=/dev/full", "--json=r.json")
    assert (done.status, report()["verdict"]) == (2, "failed")
    assert "Sorts is not fully delegated" in done.out
    assert "markdown report could not be written to /dev/full: No space" in done.out


def test_options_reach_the_stages(command, checked_cases):
    data = image(batch=3)
    np.save("data.npy", data.double().numpy())
    options = ["--calibration=data.npy", "--quantized-io", "--no-quantize", "--no-strict"]
    options += ["--tolerance=2.5", "--numerics=off", "--timeout=7", "--memory-mode=Sram_Only"]
    assert command("models.py::good", *ONCE, "--target=xnnpack", *options).status == 0
    call, other = checked_cases
    assert (call.case.target.id, other.case.target.id) == (f"{U55}-Sram_Only", "xnnpack")
    given = {name: value for name, value in vars(call.model.recipe).items() if value is not None}
    assert given == {"quantize": False, "quantized_io": True, "strict": False, "gradients": True}
    assert (call.case.options.tolerance, call.case.options.numerics) == (2.5, "off")
    assert call.case.options.timeout == 7
    assert torch.equal(torch.cat([x for (x,) in call.samples]), data)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_npz_holds_the_samples_of_several_inputs(command, checked_cases, by_name):
    Path("pair.py").write_text(
        "import torch\n"
        "class Conv(torch.nn.Module):\n"
        "    def forward(self, left, right): return left - right\n"
        "def build(): return Conv().eval(), (torch.ones(1, 4), torch.ones(1, 4))\n"
    )
    left, right = torch.rand(2, 3, 4)
    if by_name:
        np.savez("data.npz", right=right.numpy(), left=left.numpy())
    else:
        np.savez("data.npz", left.numpy(), right.numpy())
    assert command("pair.py:build", *ONCE, "--calibration=data.npz").status == 0
    columns = map(torch.cat, zip(*checked_cases[0].samples, strict=True))
    assert torch.equal(torch.stack([*columns]), torch.stack([left, right]))


def test_methods_with_their_own_state_and_data(command, checked_cases):
    np.save("frames.npy", image(batch=3).numpy())
    options = ("--methods", "--state=decode=1=1", "--calibration", "encode=frames.npy")
    assert command("models.py:parts", *ONCE, *options).status == 0
    encode, decode = checked_cases[0].model.methods.values()
    assert (encode.name, encode.state, len(checked_cases[0].samples)) == ("encode", None, 3)
    assert (decode.name, decode.state) == ("decode", {1: 1})


def test_a_forgotten_methods_option_is_pointed_out(command, checked_cases):
    assert "add --methods" in command("models.py:parts", *ONCE).err
    assert "add --methods" not in command("models.py:parts", *ONCE, "--methods").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["models.py:good", "--methods"], "must be a dict by the methods' names"),
        (["models.py:parts", "--methods", "--state=1=1"], "write --state METHOD=VALUE"),
        (["models.py:parts", "--methods", "--state=decod=1=1"], "Did you mean 'decode'"),
        (["models.py:pair", "--state=1"], "as in 1=1,2=3, or none"),
        (["models.py:pair", "--state=1=7"], "state names output 7"),
    ],
)
def test_wrong_methods_or_state_are_misuse(command, arguments, message):
    done = command(*arguments, *ONCE)
    assert (done.status, message in done.err) == (2, True), done.err


def test_accuracy_options(command, checked_cases):
    np.save("held_out.npy", image(batch=3).numpy())
    options = ["--evaluation=held_out.npy", "--min-sqnr=off", "--min-agreement=0.9"]
    assert command("models.py:good", *ONCE, *options).status == 0
    (call,) = checked_cases
    assert (len(call.evaluation), call.case.accuracy_limits) == (3, ["min_agreement"])


def test_every_run_gets_the_same_random_values(command, checked_cases):
    for seed in (1, 2):
        torch.manual_seed(seed)
        command("models.py:good", *ONCE)
    first, second = (call.model for call in checked_cases)
    assert torch.equal(first.module.conv.weight, second.module.conv.weight)


@pytest.mark.parametrize(
    ("file", "imports"),
    [
        ("my dïr/net-v1.2.py", "from beside import good"),
        ("my dïr/random.py", "from models import good"),
        ("package/net.py", "from .beside import good"),
    ],
)
def test_files_as_projects_have_them(command, checked_cases, file, imports):
    random = sys.modules["random"]
    Path(file).parent.mkdir()
    Path(file).write_text(f"{imports}\nif __name__ == '__main__': raise SystemExit(3)")
    Path(file).with_name("beside.py").write_text(MODELS)
    if file.startswith("package"):
        Path("package/__init__.py").touch()
    assert command(f"{file}:good", *ONCE).status == 0
    assert sys.modules["random"] is random


@pytest.fixture
def bad_files(command):
    torch.save(Conv().state_dict(), "checkpoint.pt2")
    np.save("whole.npy", image().numpy())
    np.save("objects.npy", np.array([print]), allow_pickle=True)
    np.savez("objects.npz", np.array([print]))
    np.savez("misnamed.npz", frames=image().numpy())
    Path("cut.pt2").write_bytes(Path("checkpoint.pt2").read_bytes()[:-30])
    Path("cut.npy").write_bytes(Path("whole.npy").read_bytes()[:-30])
    Path("syntax.py").write_text("def good(:\n")
    for name in ("empty.pt2", "model.onnx", "model.pte"):
        Path(name).touch()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.pt2", "Cannot read absent.pt2: No such file"),
        ("absent.pte", "Cannot read absent.pte: No such file"),
        ("absent.py:good", "Cannot read absent.py: No such file"),
        (".", "Is a directory"),
        ("model.onnx", "is not a .pt2, a .pte or a file.py:function"),
        ("empty.pt2", "is truncated, or not a .pt2"),
        ("cut.pt2", "is truncated, or not a .pt2"),
        ("checkpoint.pt2", "cannot load checkpoint.pt2"),
        ("model.pte", "is not an ExecuTorch .pte"),
        ("models.py", "as in models.py:build"),
        ("models.py:goood", "Did you mean 'good'"),
        ("models.py:only_a_model", "must return (model, inputs), not Conv"),
        ("models.py:broken", "at models.py:9: OSError: no weights"),
        ("models.py:exits", "SystemExit"),
        ("syntax.py:good", "Importing syntax.py raised: SyntaxError"),
        ("models.py:good --calibration=absent.npy", "Cannot read absent.npy"),
        ("models.py:good --calibration=cut.npy", "not a whole .npy"),
        ("models.py:good --calibration=objects.npy", "not a whole .npy"),
        ("models.py:good --calibration=objects.npz", "not a whole .npy or .npz"),
        ("models.py:good --calibration=misnamed.npz", "0 tensors for argument x"),
        ("models.py:good --target=ethos-u85", "Did you mean 'ethos-u85-128'"),
        ("models.py:good --layouts=", "nothing would be checked"),
        ("models.py:good --max-sram=-1", "--max-sram must be a number, 0 or more"),
        ("models.py:good --timeout=0", "--timeout must be above 0"),
        ("models.py:good --json=models.py", "would overwrite models.py"),
        ("models.py:good --html=/proc/report", "--html: cannot write"),
        ("models.py:good --cache-dir=models.py", "--cache-dir: cannot write"),
        ("model.pte --max-cycles=1", "--max-cycles does not apply to a .pte"),
        ("model.pte --layouts=given", "--layouts does not apply to a .pte"),
    ],
)
def test_misuse_gets_one_line(command, bad_files, checked_cases, arguments, message):
    done = command(*arguments.split(), "--target", U55)
    assert (done.status, done.out, checked_cases) == (2, "", [])
    (line,) = done.err.splitlines()
    assert message in line
    assert Path("models.py").read_text() == MODELS


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "needs a target: add --target"),
        ("--target=xnnpack --max-cycle=1", "unrecognized arguments"),
        ("--target=xnnpack --allow=aten.sort", "as in aten.argmax=1"),
        ("--target=xnnpack --memory-mode=Sram_Only", "needs an Ethos-U"),
    ],
)
def test_bad_options(command, arguments, message):
    done = command("models.py:good", *arguments.split())
    assert done.status == 2
    assert message in done.err


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("--help", 0, "pytest-delegation COMMAND --help"),
        ("--version", 0, f"pytest-delegation {version('pytest-delegation')}\n"),
        ("check --help", 0, "Loading one can run code"),
        ("check absent.pt2 --target xnnpack", 2, "Cannot read absent.pt2"),
    ],
)
def test_help_and_slips_import_neither_torch_nor_pytest(tmp_path, arguments, status, text):
    command = [sys.executable, "-X", "importtime", "-m", "pytest_delegation", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pytest_delegation.cli" in imported
    assert not imported & {"torch", "executorch", "numpy", "pytest"}
    assert done.returncode == status
    assert text in done.stdout + done.stderr


@pytest.mark.real
@pytest.mark.essential
def test_pt2_then_its_pte(command):
    torch.export.save(torch.export.export(Sorts(), (image(),)), "model.pt2")
    done = command("model.pt2", *ONCE, "--artifacts=kept")
    assert done.status == 1
    assert "return torch.sort(self.conv(x)).values" in done.out

    (pte,) = map(str, Path("kept").glob("*/model.pte"))
    assert command(pte, "--target", U55).status == 1
    allowed = (pte, "--target", U55, "--allow=aten.sort=1")
    done = command(*allowed)
    assert done.status == 0
    assert "Its numbers were not compared with a model" in done.out
    assert command(*allowed, "--target=ethos-u85-128", "--json=r.json").status == 1
    assert [case["status"] for case in report()["cases"]] == ["delegated", "fallback"]
    assert "over_budget" in command(*allowed, "--max-delegates=0").out
    assert command(*allowed, "--memory-mode=Shared_Sram").status == 0
    assert "the NPU's scratch arena" in command(*allowed, "--max-ram=9").out
    assert "max_scratch_size: limit 9" in command(*allowed, "--max-scratch-size=9").out
    assert "=Shared_Sram" in command(*allowed, "--memory-mode=Sram_Only").out
    assert "accepts no conversion" in command(*allowed, "--quantized-io").out

    Path("cut.pte").write_bytes(Path(pte).read_bytes()[:600])
    done = command("cut.pte", "--target", U55)
    assert (done.status, len(done.err.splitlines())) == (2, 1)
    assert "truncated or damaged" in done.err


@pytest.mark.real
def test_only_a_cache_dir_outlasts_the_run(command):
    def first_word(*options):
        return command("models.py:good", *ONCE, "-v", *options).out.split()[0]

    assert first_word() == "delegated"
    assert {path.name for path in Path().iterdir()} <= {"models.py", "__pycache__"}
    assert [first_word("--cache-dir=cache") for _ in range(2)] == ["delegated", "delegated*"]


@pytest.mark.parametrize("flag", ["--json", "--markdown", "--html"])
def test_a_report_replaces_no_file_of_the_users(command, flag):
    Path("index.html").write_text("<!DOCTYPE html><p>Ours")
    for misspelt in ((), ("--no-such-flag",)):
        assert command("models.py:good", *ONCE, flag, "index.html", *misspelt).status == 2
        assert Path("index.html").read_text() == "<!DOCTYPE html><p>Ours"
