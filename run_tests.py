"""Run the project's tests with nothing but Python. Arguments are passed on to tox.

tox is installed under .tox/, and builds its environments there with this Python.
"""

import configparser
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TOOLS = ROOT / ".tox" / f"tools-{sys.version_info.major}.{sys.version_info.minor}"


def run(*command):
    if status := subprocess.call([TOOLS / "bin/python", "-m", *command], cwd=ROOT):
        sys.exit(status)


# This script is what a newcomer runs first, with whichever Python they have.
if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"The tests need Python 3.11 or later, and this is {sys.version.split()[0]}.")
if not (TOOLS / "bin/pip").exists():
    venv.create(TOOLS, with_pip=True, symlinks=True, clear=True)
config = configparser.ConfigParser(interpolation=None)
config.read(ROOT / "tox.ini", encoding="utf-8")
run("pip", "install", "--quiet", "--disable-pip-version-check", *config["tox"]["requires"].split())
run("tox", *sys.argv[1:])
