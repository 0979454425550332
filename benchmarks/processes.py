"""Run one whole process of a benchmark, and measure it."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Measured:
    seconds: float
    # Of the largest single process, in the unit of ru_maxrss; only ratios are shown.
    peak_memory: int


def python(*arguments: str, **variables: str) -> Measured:
    paths = os.pathsep.join([str(HERE), str(HERE.parent / "example_models")])
    commands = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | variables | {"PYTHONPATH": paths, "PATH": commands}
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, cwd=HERE, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()[-4000:]}")
    return Measured(seconds, usage.ru_maxrss)


def pytest(file: str, cache: Path, *options: str, **variables: str) -> Measured:
    """Run pytest with no other plugins than this one and xdist."""
    plugins = ("-p", "pytest_delegation.plugin", "-p", "xdist.plugin")
    settings = ("-c", os.devnull, "--rootdir", str(HERE), "-o", f"cache_dir={cache}")
    arguments = ("-m", "pytest", file, *plugins, *settings, *options)
    return python(*arguments, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **variables)
