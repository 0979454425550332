"""The compiler with which ExecuTorch reads and writes `.pte` files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files

from ..isolation.global_state import environment_restored


@contextmanager
def flatc_found() -> Iterator[None]:
    """ExecuTorch 1.1 looks for its own `flatc` on PATH, so only in an activated venv."""
    bundled = files("executorch.data.bin") / "flatc"
    with environment_restored():
        if bundled.is_file():
            os.environ.setdefault("FLATC_EXECUTABLE", str(bundled))
        yield
