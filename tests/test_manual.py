"""What the manual says is what the product does."""

import doctest
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from pytest_delegation.core.warning_codes import WarningCode
from support import OTHER_PLUGINS_OFF, ROOT, only_on

WITH_AN_EXAMPLE = [*sorted(ROOT.glob("docs/guides/*.md")), ROOT / "docs/reference/commands.md"]
GIT_USER = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in (("NAME", "test"), ("EMAIL", "test@example.com"))
}


def save(block, folder):
    """The block's first line is a comment with the name of its file."""
    file = folder / block.partition("\n")[0].removeprefix("# ")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(block)


def edit(block, folder):
    heading, _, changes = block.partition("\n")
    file = folder / heading.removeprefix("--- ")
    for change in changes.split("\n\n"):
        lines = change.splitlines()
        old, new = ("\n".join(x[1:] for x in lines if x[0] in (sign, " ")) for sign in "-+")
        assert file.read_text().count(old) == 1
        file.write_text(file.read_text().replace(old, new))


def run_session(block, folder, variables):
    """Run each command, and hold what it prints against the lines below it. `...` is any text."""
    for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
        if command.startswith("export "):
            variables.update(word.split("=") for word in shlex.split(command)[1:])
            continue
        done = subprocess.run(
            command, shell=True, cwd=folder, env=variables, capture_output=True, text=True
        )
        is_alike = doctest.OutputChecker().check_output(expected, done.stdout, doctest.ELLIPSIS)
        assert is_alike, f"$ {command}\n{done.stdout}{done.stderr}"
        assert done.returncode == bool(re.search(r"\d failed in |Delegation: failed", done.stdout))


def blocks_of(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def variables(tmp_path):
    return {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "HOME": str(tmp_path),
        "PYTEST_ADDOPTS": shlex.join(OTHER_PLUGINS_OFF),
        **GIT_USER,
    }


@pytest.mark.system
@only_on((1, 6))
def test_the_tutorial_goes_as_it_is_written(tmp_path, variables):
    page = ROOT / "docs/tutorial.md"
    for language, block in blocks_of(page):
        if language == "console":
            run_session(block, tmp_path, variables)
        elif language == "diff":
            edit(block, tmp_path)
        else:
            save(block, tmp_path)
    # The job's last step is the command that the reader has tried.
    last_step = (tmp_path / ".github/workflows/delegation.yml").read_text().rpartition("run: ")[2]
    assert f"$ {last_step}" in page.read_text()
    assert (tmp_path / "summary.md").exists()


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "example_models", tmp_path / "example_models")
    return Path(shutil.copy(ROOT / "pyproject.toml", tmp_path)).parent


@pytest.mark.system
@only_on((1, 6))
def test_the_readme_shows_what_its_commands_print(clone, variables):
    sessions = [block for language, block in blocks_of(ROOT / "README.md") if language == "console"]
    assert len(sessions) == 3
    for block in sessions:
        run_session(block, clone, variables)


@pytest.mark.system
@pytest.mark.slow
@only_on((1, 6))
@pytest.mark.parametrize("page", WITH_AN_EXAMPLE, ids=lambda page: page.stem)
def test_a_guide_begins_with_an_example_that_runs(clone, variables, page):
    language, block = blocks_of(page)[0]
    if language == "python":
        (clone / "example_models/test_guide.py").write_text(block)
        block = "$ pytest -q example_models/test_guide.py\n...\n1 passed...\n"
    assert block.startswith("$ ")
    run_session(block, clone, variables)


def test_the_manual_stays_short():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    assert sum(len(page.read_text().split()) for page in pages) <= 22_000


def test_the_changelog_begins_with_this_version():
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert newest[1] == version("pytest-delegation")


def test_every_warning_code_is_in_the_reference():
    reference = (ROOT / "docs/reference/verdicts.md").read_text()
    assert [code for code in WarningCode if f"`{code}`" not in reference] == []


def test_every_flag_and_ini_key_is_in_the_reference(run):
    names = set(re.findall(r"--delegation-[\w-]+|delegation_\w+", run(None, "--help").output))
    reference = (ROOT / "docs/reference/marker.md").read_text()
    assert len(names) > 20
    assert [name for name in names if not re.search(rf"`{name}[`=]", reference)] == []


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_links_outside_the_site_lead_somewhere(page):
    """MkDocs checks those in docs/."""
    links = re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", (ROOT / page).read_text())
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists(), path
        if anchor:
            text = (ROOT / path).read_text().lower().replace("`", "")
            assert f"# {anchor.replace('-', ' ')}\n" in text
