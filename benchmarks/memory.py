"""Compare how memory grows over 100 cases with upstream's own leak.

The figure is the slope of resident memory from the eleventh case on, with the child process.
"""

import statistics
import tempfile
from pathlib import Path

from processes import pytest, python
from scale import scaled

WARM_UP = scaled(10, 0)


def growth_per_case(log: Path) -> float:
    resident = [int(line) for line in log.read_text().split()][WARM_UP:]
    return statistics.linear_regression(range(len(resident)), resident).slope


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    python("hundred_cases.py", MEMORY_LOG=str(folder / "plain"))
    pytest("hundred_cases.py", folder / "cache", MEMORY_LOG=str(folder / "plugin"))
    plain, plugin = growth_per_case(folder / "plain"), growth_per_case(folder / "plugin")
print(f"Upstream's own leak: {plain / 1e6:.2f} MB per lowering")
print(f"With the plugin and its child process: {plugin / plain:.2f} times that")
