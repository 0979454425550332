"""The backends. Importing them loads neither torch nor ExecuTorch."""

from ..records.errors import require_known
from .ethos_u.board import ACCELERATORS, EthosU
from .ethos_u.target import EthosUTarget
from .protocol import Target
from .xnnpack.target import XnnpackTarget

__all__ = ["TARGET_NAMES", "EthosU", "resolve_target"]

TARGET_NAMES = (*ACCELERATORS, XnnpackTarget.name)


def resolve_target(target: object) -> Target:
    if isinstance(target, EthosU):
        return EthosUTarget(target)
    name = require_known("target", target, TARGET_NAMES)
    return XnnpackTarget() if name == XnnpackTarget.name else EthosUTarget(EthosU(name))
