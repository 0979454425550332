"""Fail a test when a PyTorch model does not run wholly and correctly on its accelerator."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import assert_fully_delegated, check, load
    from .backends import Backend, EthosU
    from .core.errors import DelegationError, DelegationSetupError
    from .core.result import Result
    from .plugin.fixture import Delegation

__all__ = [
    "Backend",
    "Delegation",
    "DelegationError",
    "DelegationSetupError",
    "EthosU",
    "Result",
    "assert_fully_delegated",
    "check",
    "load",
]

# Imported on first use, so that `check` needs no pytest and a pytest run starts quickly.
_HOMES = {
    "Backend": ".backends",
    "Delegation": ".plugin.fixture",
    "DelegationError": ".core.errors",
    "DelegationSetupError": ".core.errors",
    "EthosU": ".backends",
    "Result": ".core.result",
    "assert_fully_delegated": ".api",
    "check": ".api",
    "load": ".api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
