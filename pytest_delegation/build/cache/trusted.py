"""What a key may know by name alone, as the tools' versions fix it, unless the user patched it."""

import logging
import operator
import re
import sys
import sysconfig
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path, PurePath
from types import FunctionType, ModuleType
from typing import Any

from ...core.errors import Uncacheable

_UPSTREAM = ("torch", "torchao", "executorch")
_QUANTIZERS = r"(torchao|executorch)\..*quantiz.*"
_BUILTINS = (
    "abs all any bool dict divmod enumerate filter float int isinstance iter len list map max min "
    "next object pow print range reversed round set slice sorted str sum super tuple zip"
)
_LOG_CALLS = ("debug", "info", "warning", "warn", "error", "exception", "critical", "log")

# None of these reads a file or the environment, or looks up a name that it is given as text.
_IN_ANY_FUNCTION = (
    r"torch\.(?!compile$|from_file$)\w+",
    r"torch\.(nn|functional|_tensor|_C\._(nn|fft|linalg|special))\..+",
    r"torch\.ops\.aten\..+",
    r"torch\.(_jit_internal\..+|jit\._trace\.is_tracing)",
    # What `@torch.no_grad()` is made of.
    r"torch\.(autograd\.grad_mode|utils\._contextlib)\..+",
    _QUANTIZERS,
    rf"builtins\.({'|'.join(_BUILTINS.split())}|\w*(Error|Exception|Warning))",
    r"(math|itertools|_operator)\.\w+",
    r"abc\.ABC|typing\.Generic|collections\.OrderedDict|functools\.partial",
    r"types\.SimpleNamespace|argparse\.Namespace",
    r"enum\.(Enum|IntEnum|StrEnum|Flag|IntFlag|ReprEnum)",
    r"pathlib\.(_local\.)?(Pure)?(Posix)?Path|posix\.fspath|posixpath\.(join|dirname|basename)",
    # A check turns logging and warnings off, so these do nothing.
    rf"logging\.(getLogger|{'|'.join(_LOG_CALLS)})|_warnings\.warn",
    r"pytest_delegation\.[\w.]+\.EthosU",
)
_LOWERING = (
    r"executorch\.(exir|export|devtools\.backend_debug|extension\.export_util)\..+",
    r"executorch\.backends\.(?!.*\b(test|scripts)\b).+",
    r"torch\.export\.(export|Dim|dynamic_shapes\..+)",
)
# Functions that open files only through Python's `open`, which `upstream/opened_files.py` sees.
_IN_AN_EXPORT_FUNCTION = (
    *_LOWERING,
    r"torch\.(random\.manual_seed|serialization\.load)",
    r"numpy\.(lib\.\w+\.)?load|numpy\.(u?int|float)\d+",
    r"_?io\.open|json\.loads?|copy\.deepcopy",
)

# A path or a logger is a plain value, unless some code that could get it names one of these.
_OF_A_PATH = frozenset(dir(Path)) - frozenset(dir(PurePath))
_OF_A_LOGGER = frozenset(dir(logging.root)) - {
    *_LOG_CALLS,
    *("__init__", "isEnabledFor", "name", "parent", "root"),
}


@dataclass(frozen=True)
class Trust:
    """What one kind of the user's code may use. Names are dotted, and begin with their module."""

    _names: re.Pattern[str]
    _imports: re.Pattern[str]
    # By kind of object, the attributes through which it reaches the world outside.
    ways_out: dict[str, frozenset[str]]

    def knows(self, name: str) -> bool:
        return bool(self._names.fullmatch(name))

    def lets_import(self, name: str) -> bool:
        """A function often imports its tools itself, to keep collection quick."""
        return bool(self._imports.fullmatch(name))


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


NOTHING = Trust(_any_of(), _any_of(), {})
QUANTIZER_FUNCTION = Trust(
    _any_of(*_IN_ANY_FUNCTION), _any_of(_QUANTIZERS), {"Path": _OF_A_PATH, "logger": _OF_A_LOGGER}
)
EXPORT_FUNCTION = Trust(
    _any_of(*_IN_ANY_FUNCTION, *_IN_AN_EXPORT_FUNCTION),
    _any_of(_QUANTIZERS, *_LOWERING),
    {"Path": _OF_A_PATH - {"open", "read_text", "read_bytes"}, "logger": _OF_A_LOGGER},
)


def is_upstreams(name: str) -> bool:
    return name.partition(".")[0] in _UPSTREAM


# Find a part of ExecuTorch or torchao that the user's code has replaced or added to.


_PATCHED = ("executorch.", "torchao.quantization.pt2e")
_PASS_MANAGER = "executorch.backends.arm._passes.arm_pass_manager"
_TABLES = frozenset({dict, defaultdict, OrderedDict, list, set})
_TABLE_DEPTH = 3
_TOOLS = ("executorch", "torchao", "torch", "pytest_delegation")


# All values of the last search that found nothing. To compare them is twenty times as quick.
_unpatched: list[object] = []


def require_unpatched() -> None:
    """Raise for the user's functions, classes, their instances and mocks, in upstream's tables too.

    It does not see a changed number, or a table whose entries are all upstream's own.
    """
    if getattr(sys.modules.get(_PASS_MANAGER), "_registered_pass_insertions", None):
        raise Uncacheable("A pass is registered with Arm's pass manager")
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
            raise Uncacheable(f"{name} is patched", (code.co_filename, code.co_firstlineno))
    elif type(value).__module__ == "unittest.mock" or _is_of_the_user(value):
        raise Uncacheable(f"{name} is patched")


def _is_of_the_user(value: Any) -> bool:
    """Whether the value is one of the user's classes, or an instance of one."""
    module = str((value if issubclass(type(value), type) else type(value)).__module__)
    return _is_users(getattr(sys.modules.get(module), "__file__", None), module)


@cache
def _is_users(file: str | None, module: str | None) -> bool:
    """Upstream's modules hold much that they have imported from other installed packages."""
    if file is None or str(module).partition(".")[0] in _TOOLS:
        return module == "__main__"
    is_installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return not is_installed and not Path(file).is_relative_to(sysconfig.get_path("stdlib"))
