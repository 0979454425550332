"""Run one whole process of a benchmark, and measure it."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
SECONDS_BETWEEN_SAMPLES = 0.1


@dataclass(frozen=True)
class Measured:
    seconds: float
    # Resident bytes of the process and all its children together.
    peak_memory: int


def python(*arguments: str, **variables: str) -> Measured:
    own = [str(HERE), str(HERE.parent / "example_models")]
    paths = os.pathsep.join(filter(None, [*own, os.getenv("PYTHONPATH")]))
    commands = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | variables | {"PYTHONPATH": paths, "PATH": commands}
    # With it, every process would compile torch again.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, cwd=HERE, env=environment, stdout=log, stderr=log)
        peak = 0
        while process.poll() is None:
            peak = max(peak, resident_memory(psutil.Process(process.pid)))
            with suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_BETWEEN_SAMPLES)
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()[-4000:]}")
    return Measured(seconds, peak)


def resident_memory(parent: psutil.Process) -> int:
    total = 0
    for process in (parent, *parent.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def pytest(file: str, cache: Path, *options: str, **variables: str) -> Measured:
    """Run pytest with no other plugins than this one and xdist."""
    plugins = ("-p", "pytest_delegation.plugin", "-p", "xdist.plugin")
    settings = ("-c", os.devnull, "--rootdir", str(HERE), "-o", f"cache_dir={cache}")
    arguments = ("-m", "pytest", file, *plugins, *settings, *options)
    return python(*arguments, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **variables)
