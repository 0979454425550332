"""The backends. Importing them loads neither torch nor ExecuTorch."""

from collections.abc import Callable
from typing import Any

from ..records.errors import require_known
from .cortex_m.target import CortexMTarget
from .custom.backend import Backend
from .custom.target import CustomTarget
from .ethos_u.board import EthosU
from .ethos_u.target import EthosUTarget
from .protocol import Target
from .vgf.target import VgfTarget
from .xnnpack.target import XnnpackTarget

__all__ = ["TARGET_NAMES", "TOOLS", "Backend", "EthosU", "resolve_target"]

_BACKENDS: tuple[type[Target], ...] = (
    EthosUTarget,
    CortexMTarget,
    VgfTarget,
    XnnpackTarget,
    CustomTarget,
)

_BY_NAME = {name: backend for backend in _BACKENDS for name in backend.names}
TARGET_NAMES = tuple(_BY_NAME)
# The distributions that the backends need besides ExecuTorch.
TOOLS = tuple(dict.fromkeys(tool for backend in _BACKENDS for tool in backend.tools))


def resolve_target(target: object) -> Target:
    for backend in _BACKENDS:
        if backend.described_by and isinstance(target, backend.described_by):
            make: Callable[[Any], Target] = backend
            return make(target)
    name = require_known("target", target, TARGET_NAMES)
    return _BY_NAME[name](name)
