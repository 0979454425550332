"""The backends. Importing them loads neither torch nor ExecuTorch."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from typing import Any

from ..core.errors import require_known, require_matching
from .cortex_m import CortexMTarget
from .custom import Backend, CustomTarget
from .ethos_u import EthosUTarget
from .ethos_u.board import EthosU
from .target import Target
from .vgf import VgfTarget
from .xnnpack import XnnpackTarget

__all__ = [
    "TARGET_NAMES",
    "Backend",
    "EthosU",
    "installed_versions",
    "resolve_target",
    "resolve_targets",
]

_BACKENDS: tuple[type[Target], ...] = (
    EthosUTarget,
    CortexMTarget,
    VgfTarget,
    XnnpackTarget,
    CustomTarget,
)

_BY_NAME = {name: backend for backend in _BACKENDS for name in backend.names}
TARGET_NAMES = tuple(_BY_NAME)


def resolve_target(target: object) -> Target:
    for backend in _BACKENDS:
        if backend.described_by and isinstance(target, backend.described_by):
            make: Callable[[Any], Target] = backend
            return make(target)
    name = require_known("target", target, TARGET_NAMES)
    return _BY_NAME[name](name)


def _one_by_one(target: object) -> list[object]:
    """The targets that a pattern stands for."""
    if isinstance(target, EthosU):
        names = require_matching("target", target.name, EthosUTarget.names)
        return [replace(target, name=name) for name in names]
    if isinstance(target, str):
        return list(require_matching("target", target, TARGET_NAMES))
    return [target]


def resolve_targets(given: Iterable[object]) -> list[Target]:
    listed = [each for target in given for each in _one_by_one(target)]
    targets = [resolve_target(each) for n, each in enumerate(listed) if each not in listed[:n]]
    # Ids name the ini file but not its folder, so two boards can have the same id.
    seen: Counter[str] = Counter()
    for target in targets:
        seen[target.id] += 1
        if seen[target.id] > 1:
            target.id += f"-{seen[target.id]}"
    return targets


def installed_versions() -> dict[str, str]:
    """The versions that reports and baselines record."""
    tools = (tool for backend in _BACKENDS for tool in backend.tools)
    versions = {}
    for name in ("pytest-delegation", "executorch", "torch", "torchao", *tools):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
