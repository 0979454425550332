"""Folders, installations and other plugins as users have them."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile

import pytest
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec

import plain_recipe
from support import HEADER, ROOT

PASSING = "@once\ndef test_a(delegation): delegation.check(Conv(), image())"


@pytest.mark.real
@pytest.mark.plumbing
def test_spaces_and_non_ascii_letters_in_every_path(run, pytester, monkeypatch):
    project, temporary = pytester.mkdir("mön  projet"), pytester.mkdir("tmp  dïr --x")
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.chdir(project)
    shutil.copy(ROOT / "example_models/board.ini", project / "mÿ board.ini")
    (project / "test_ünï.py").write_text(
        HEADER
        + """
boards = [EthosU("ethos-u55-128", config_ini=ini, system_config="Doorbell_U55")
          for ini in ("mÿ board.ini", os.path.abspath("mÿ board.ini"))]
@marked(boards, layouts="given")
def test_a(delegation, monkeypatch):
    monkeypatch.chdir("..")
    delegation.check(Conv(), image())
"""
    )
    run(None, "--delegation-artifacts=ärt ifacts").result.assert_outcomes(passed=2)


@pytest.mark.real
@pytest.mark.parametrize("options", [("-pno:cacheprovider",), ("-o", "cache_dir=/proc/read-only")])
@pytest.mark.plumbing
def test_without_a_writable_cache_layouts_still_share_work(run, pytester, options):
    """/proc stands for a read-only checkout, since permissions do not stop root."""
    code = """
        @marked("ethos-u55-128", layouts=["given", "contiguous"])
        def test_a(delegation): delegation.check(Conv(), image())
    """
    done = run(code, *options)
    assert [(c["outcome"], c["reused"]) for c in done.cases] == [
        ("passed", False),
        ("passed", True),
    ]
    assert {path.name for path in pytester.path.iterdir()} <= {
        "test_user.py",
        "report.json",
        "__pycache__",
    }


@pytest.mark.real
@pytest.mark.plumbing
def test_with_pytest_randomly_all_runs_see_the_same_values(run):
    code = """
        import numpy as np
        @once
        def test_a(delegation): delegation.check(Conv(), np.random.rand(1, 3, 6, 8).astype("f4"))
    """
    runs = [run(code, f"--randomly-seed={seed}", plugins=()).cases[0] for seed in (1, 2)]
    assert [(case["outcome"], case["reused"]) for case in runs] == [
        ("passed", False),
        ("passed", True),
    ]


def test_rerun_case_appears_once(run):
    code = """
        models = iter([Sorts, Conv])
        @once
        def test_a(delegation): delegation.check(next(models)(), image())
    """
    (case,) = run(code, "--reruns=1").cases
    assert (case["model"], case["outcome"], case["index"]) == ("Conv", "passed", 0)


@pytest.mark.real
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.system)])
def test_installed_and_not_activated(tmp_path, source):
    """The new venv borrows torch and ExecuTorch from this one, to save the download."""

    def call(*command, **options):
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr

    project, venv, user = tmp_path / "project", tmp_path / "venv", tmp_path / "user"
    shutil.copytree(ROOT / "pytest_delegation", project / "pytest_delegation")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if source == "wheel":
        call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", cwd=project)
        (requirement,) = project.glob("dist/*.whl")
    else:
        git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com")
        for command in (["init"], ["add", "."], ["commit", "-m", "Add all"]):
            call(*git, *command, cwd=project)
        requirement = f"git+{project.as_uri()}"
    python = venv / "bin/python"
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    call(python, "-m", "pip", "install", *options, requirement)

    user.mkdir()
    (user / "test_model.py").write_text(f"""
import pytest, torch, pytest_delegation
@pytest.mark.fully_delegated("ethos-u55-128", layouts="given")
def test_model():
    assert pytest_delegation.__file__.startswith({str(venv)!r})
    torch.nn.Linear(4, 4)(torch.randn(1, 4))
""")
    environment = {"PATH": os.defpath, "HOME": str(tmp_path)}
    call(python, "-m", "pytest", "--delegation-html=report.html", cwd=user, env=environment)
    assert "1 case: 1 delegated" in (user / "report.html").read_text()

    # In a new process, nothing has registered the quantized ops that this program names.
    x = torch.randn(1, 4)
    converted = plain_recipe.quantize(torch.nn.Linear(4, 4), x, EthosUCompileSpec("ethos-u55-128"))
    torch.export.save(torch.export.export(converted, (x,)), user / "model.pt2")
    arguments = ("check", "model.pt2", "--target=ethos-u55-128", "--layouts=given")
    call(venv / "bin/pytest-delegation", *arguments, cwd=user, env=environment)
