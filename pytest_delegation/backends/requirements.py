"""Setup errors for a package that is missing or too old."""

import re
from importlib import import_module
from importlib.metadata import version

from ..errors import DelegationSetupError


def executorch_release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version("executorch"))[:2]))


def require_release(target: str, least: tuple[int, int]) -> None:
    if executorch_release() < least:
        wanted = ".".join(map(str, least))
        raise DelegationSetupError(
            f"{target} needs ExecuTorch {wanted} or later, and this is {version('executorch')}. "
            f'Upgrade with: pip install -U "executorch[ethos-u]>={wanted}"'
        )


def require_module(module: str, tool: str, install: str) -> None:
    try:
        import_module(module)
    except ImportError as error:
        raise DelegationSetupError(
            f"{tool} is missing ({error}). Install it with: pip install {install}"
        ) from None
