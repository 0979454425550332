"""The functions and classes that a key may know by name alone, as the tools' versions fix them."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path, PurePath

_UPSTREAM = ("torch", "torchao", "executorch")
_QUANTIZERS = r"(torchao|executorch)\..*quantiz.*"
_BUILTINS = (
    "abs all any bool dict divmod enumerate filter float int isinstance iter len list map max min "
    "next object pow print range reversed round set slice sorted str sum super tuple zip"
)
_LOG_CALLS = ("debug", "info", "warning", "warn", "error", "exception", "critical", "log")

# None of these reads a file or the environment, looks up a name that it is given as text, or tells
# export from an eager run.
_IN_A_MODEL = (
    r"torch\.(?!compile$|from_file$|is_grad_enabled$)\w+",
    r"torch\.(nn|functional|_tensor|_C\._(nn|fft|linalg|special))\..+",
    r"torch\.ops\.aten\..+",
    # These give the same answer in export.
    r"torch\.(_jit_internal\..+|jit\._trace\.is_tracing)",
    # What `@torch.no_grad()` is made of.
    r"torch\.(autograd\.grad_mode|utils\._contextlib)\..+",
    # Every timm model has a branch for checkpointing. The second is that function's decorator.
    r"torch\.(utils\.checkpoint\.checkpoint|_compile\._disable_dynamo\..+)",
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
# These may open files, but only through Python's `open`, where `isolation/opened_files.py` sees it.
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


MODEL = Trust(
    _any_of(*_IN_A_MODEL), _any_of(_QUANTIZERS), {"Path": _OF_A_PATH, "logger": _OF_A_LOGGER}
)
EXPORT_FUNCTION = Trust(
    _any_of(*_IN_A_MODEL, *_IN_AN_EXPORT_FUNCTION),
    _any_of(_QUANTIZERS, *_LOWERING),
    {"Path": _OF_A_PATH - {"open", "read_text", "read_bytes"}, "logger": _OF_A_LOGGER},
)


def is_upstreams(name: str) -> bool:
    return name.partition(".")[0] in _UPSTREAM
