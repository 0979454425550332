"""Find a part of ExecuTorch or torchao that the user's code has replaced or added to."""

import operator
import sys
import sysconfig
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from .opaque import Opaque

_PATCHED = ("executorch.", "torchao.quantization.pt2e")
_PASS_MANAGER = "executorch.backends.arm._passes.arm_pass_manager"
_TABLES = frozenset({dict, defaultdict, OrderedDict, list, set})
_TABLE_DEPTH = 3
_TOOLS = ("executorch", "torchao", "torch", "pytest_delegation")


# All values of the last search that found nothing. To compare them is twenty times as quick.
_unpatched: list[object] = []


def require_unpatched() -> None:
    """It sees the user's functions, classes, their instances and mocks, in upstream's tables too.

    It does not see a changed number, or a table whose entries are all upstream's own.
    """
    if getattr(sys.modules.get(_PASS_MANAGER), "_registered_pass_insertions", None):
        raise Opaque("A pass is registered with Arm's pass manager")
    owners = _owners(len(sys.modules))
    values = [*chain.from_iterable(vars(owner).values() for owner in owners)]
    values += _entries_of(values)
    if len(values) == len(_unpatched) and all(map(operator.is_, values, _unpatched)):
        return
    for owner in owners:
        for name, value in vars(owner).items():
            _require_upstreams(f"{owner.__name__}.{name}", value)
            for entry in () if name.startswith("__") else _entries_of([value]):
                _require_upstreams(f"{owner.__name__}.{name}", entry)
    _unpatched[:] = values


def _entries_of(values: Iterable[Any]) -> list[Any]:
    """What the tables among them hold, as the registries of node visitors and of checks do."""
    entries: list[Any] = []
    for _ in range(_TABLE_DEPTH):
        # Arm keeps its tables for each TOSA specification inside such an object.
        values = [vars(v) if type(v).__name__ == "TosaSpecMapping" else v for v in values]
        tables = {id(each): each for each in values if type(each) in _TABLES}.values()
        values = [*chain.from_iterable(t.values() if isinstance(t, dict) else t for t in tables)]
        entries += values
    return entries


@lru_cache(maxsize=1)
def _owners(module_count: int) -> list[Any]:
    """Upstream's modules and their classes. There are more only after an import."""
    owners = []
    for name, module in list(sys.modules.items()):
        if name.startswith(_PATCHED) and type(module) is ModuleType:
            classes = (each for each in vars(module).values() if issubclass(type(each), type))
            owners += [module, *(each for each in classes if vars(each).get("__module__") == name)]
    return owners


def _require_upstreams(name: str, value: Any) -> None:
    value = value.__func__ if type(value) in (staticmethod, classmethod) else value
    if type(value) is FunctionType:
        code, scope = value.__code__, value.__globals__
        if _is_users(scope.get("__file__"), scope.get("__name__")):
            raise Opaque(f"{name} is patched", (code.co_filename, code.co_firstlineno))
    elif type(value).__module__ == "unittest.mock" or _is_of_the_user(value):
        raise Opaque(f"{name} is patched")


def _is_of_the_user(value: Any) -> bool:
    """Whether it is one of the user's classes, or an instance of one."""
    module = str((value if issubclass(type(value), type) else type(value)).__module__)
    return _is_users(getattr(sys.modules.get(module), "__file__", None), module)


@cache
def _is_users(file: str | None, module: str | None) -> bool:
    """Upstream's modules hold much that they have imported from other installed packages."""
    if file is None or str(module).partition(".")[0] in _TOOLS:
        return module == "__main__"
    is_installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return not is_installed and not Path(file).is_relative_to(sysconfig.get_path("stdlib"))
