"""Constants and small helpers that several test files share.

What tests of behaviour need of private modules comes through here and through conftest.py, so that
a redesign changes these two files and not the tests.
"""

import struct
import subprocess
import sys
import time
from importlib.metadata import entry_points
from pathlib import Path

import psutil
import pytest

from installed import EXECUTORCH
from pytest_delegation.report.failure import describe_failure as describe_failure
from pytest_delegation.upstream.export_script import flatc_found

ROOT = Path(__file__).resolve().parents[1]

OTHER_PLUGINS_OFF = ("-pno:randomly", "-pno:hypothesispytest", "-pno:anyio")

# They are part of users' test ids, so they are written out here and not imported.
LAYOUT_NAMES = (
    *("given", "contiguous", "permute", "repacked", "channels_last", "transpose"),
    *("batch_slice", "crop_slice", "step_slice"),
)


HEADER = """\
import os, pytest, torch
from torch import nn
from pytest_delegation import *
from tiny_models import *
marked = pytest.mark.fully_delegated
once = marked("ethos-u55-128", layouts=["given"])
"""


def main(arguments):
    """The `pytest-delegation` command, in this process. Returns its exit status."""
    return entry_points(group="console_scripts")["pytest-delegation"].load()(arguments)


def only_on(*releases):
    names = " and ".join(f"{major}.{minor}" for major, minor in releases)
    return pytest.mark.skipif(EXECUTORCH not in releases, reason=f"a fact of ExecuTorch {names}")


def ops(result):
    return [op.op for op in result.cpu_ops]


def op_family(op):
    """Without its overload, which a graph and a `.pte` name differently."""
    return ".".join(op.split(".")[:2])


def serialized(edge):
    with flatc_found():
        return edge.to_executorch()


def block_at(data, name):
    """Where the content of a block of an Ethos-U payload begins, and its length."""
    header = data.index(name.ljust(16, b"\0"))
    return header + 32, struct.unpack_from("<I", data, header + 16)[0]


def replay(folder, fault=None):
    """Run its `repro.py` without the plugin. `fault` names a function of injected_fault."""
    inject = f"runpy.run_path({str(ROOT / 'tests/injected_fault.py')!r})[{fault!r}]();"
    code = (
        "import runpy, sys; sys.modules['pytest_delegation'] = None;"
        f"{inject if fault else ''} runpy.run_path(sys.argv[1])"
    )
    command = [sys.executable, "-c", code, folder / "repro.py"]
    return subprocess.run(command, capture_output=True, text=True, cwd="/")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_velas_command(tosa, name, system_config, memory_mode):
    """With no part of the plugin. Its files go beside `tosa`."""
    command = [sys.executable, "-m", "ethosu.vela", tosa, f"--accelerator-config={name}"]
    command += ["--config=Arm/vela.ini", "--output-format=raw", f"--output-dir={tosa.parent}"]
    command += [f"--system-config={system_config}", f"--memory-mode={memory_mode}"]
    subprocess.run(command, check=True, capture_output=True)
