"""Fail a test when a PyTorch model does not run wholly and correctly on its accelerator."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.library import check
    from .api.own_program import assert_fully_delegated
    from .backends import Backend, EthosU
    from .plugin.fixture import Delegation
    from .records.errors import DelegationError, DelegationSetupError
    from .records.result import Result

__all__ = [
    "Backend",
    "Delegation",
    "DelegationError",
    "DelegationSetupError",
    "EthosU",
    "Result",
    "assert_fully_delegated",
    "check",
]

# Imported on first use, so that `check` needs no pytest and a pytest run starts quickly.
_HOMES = {
    "Backend": ".backends",
    "Delegation": ".plugin.fixture",
    "DelegationError": ".records.errors",
    "DelegationSetupError": ".records.errors",
    "EthosU": ".backends",
    "Result": ".records.result",
    "assert_fully_delegated": ".api.own_program",
    "check": ".api.library",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
