"""Several failures belong to certain ExecuTorch releases, so their `xfail`s are conditional."""

from importlib.metadata import version

EXECUTORCH = tuple(int(part) for part in version("executorch").split(".")[:2])
