"""What the manual says is what the product does."""

import doctest
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support import OTHER_PLUGINS_OFF, ROOT, only_on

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
        assert done.returncode == (1 if "failed in" in expected else 0)


@pytest.mark.system
@only_on((1, 6))
def test_the_tutorial_goes_as_it_is_written(tmp_path):
    variables = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "HOME": str(tmp_path),
        "PYTEST_ADDOPTS": shlex.join(OTHER_PLUGINS_OFF),
        **GIT_USER,
    }
    text = (ROOT / "docs/tutorial.md").read_text()
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "console":
            run_session(block, tmp_path, variables)
        elif language == "diff":
            edit(block, tmp_path)
        else:
            save(block, tmp_path)
    # The job's last step is the command that the reader has tried.
    last_step = (tmp_path / ".github/workflows/delegation.yml").read_text().rpartition("run: ")[2]
    assert f"$ {last_step}" in text
    assert (tmp_path / "summary.md").exists()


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
