"""Describe all that an object can reach: other objects, code, and what that code names."""

import dataclasses
import enum
import hashlib
import logging
import re
import sys
import weakref
from abc import ABCMeta
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from pathlib import PosixPath, PurePosixPath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.serialization import get_safe_globals

from ...core.errors import Uncacheable
from ...execute.graphs.sources import is_users_file
from ...upstream.blame import call_out
from ...upstream.opened_files import is_of_a_tool
from .bytecode import Use, closure_of, codes_in, require_tested_python, uses_of, without_lines
from .fingerprint import PLAIN_TYPES, Origin, digest, is_plain, origin_in
from .trusted import QUANTIZER_FUNCTION, Trust, is_upstreams

# The parts of objects that keep them outside their `__dict__`.
_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    partial: ("func", "args", "keywords"),
    range: ("start", "stop", "step"),
    slice: ("start", "stop", "step"),
}
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_ENVIRONMENT = re.compile(r"(os\.)?(environb?|getenvb?)")


class Dependencies:
    """The digest for a function that no run backs up, such as the user's `quantizer` or `lower`.

    Raises `Uncacheable` on meeting anything whose behaviour the digest would not pin down.
    """

    def __init__(
        self,
        root: object,
        *,
        subject: str = "The model",
        trust: Trust = QUANTIZER_FUNCTION,
    ) -> None:
        require_tested_python()
        # All the code that it reaches, less upstream's, and the attributes that this code names.
        self.codes: list[CodeType] = []
        self.names: set[str] = set()
        self._trust = trust
        self._objects: list[object] = []
        self._numbers: dict[int, int] = {}
        # Where the object that is being described was found, and the same for each of them.
        self._origin = Origin(subject)
        self._origins: list[Origin] = []
        self._followed_kinds: dict[type, tuple[str, bool]] = {}
        self._storages: dict[int, int] = {}
        # The kinds in `Trust.ways_out` that it holds, and for each a place that takes such a way.
        self._holds: set[str] = set()
        self._ways_out: dict[str, Origin] = {}
        self.digest = digest(repr([self._refer(root), *self._descriptions(0)]))
        for kind, origin in self._ways_out.items():
            if kind in self._holds:
                raise origin.uncacheable(f"uses .{origin.name}, and can reach a {kind}")

    def _descriptions(self, done: int) -> Iterator[object]:
        """Each description is made of plain values alone, so that its `repr` says all."""
        while done < len(self._objects):
            self._origin = self._origins[done]
            yield self._describe(self._objects[done])
            done += 1

    def _refer(self, value: Any) -> object:
        """A plain value as it is, and any other by its number, so that sharing shows."""
        kind = type(value)
        if kind in PLAIN_TYPES:
            return value
        if kind is tuple:
            return "tuple", [self._refer(item) for item in value]
        if kind in (set, frozenset) and all(type(item) in PLAIN_TYPES for item in value):
            return kind.__name__, [self._refer(item) for item in sorted(value, key=repr)]
        return self._number(value)

    def _number(self, value: object) -> object:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._objects)
            self._objects.append(value)
            self._origins.append(self._origin)
        return "object", self._numbers[id(value)]

    def _describe(self, value: Any) -> object:
        # This asks the type, since `isinstance` would ask a proxy or a mock itself.
        kind = type(value)
        if kind is OrderedDict and not value and not vars(value):
            return "no hooks"
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, Tensor):
            return self._tensor(value)
        if kind is BuiltinFunctionType:
            return self._trusted(f"{value.__module__}.{value.__name__}")
        if issubclass(kind, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return self._trusted(f"torch.ops.{value}")
        if kind in _PARTS:
            return kind.__name__, [self._refer(getattr(value, part)) for part in _PARTS[kind]]
        if kind is weakref.ref:
            return "weak", self._refer(value())
        if kind is MappingProxyType:
            return "read-only", self._refer(tuple(value.items()))
        if (kind is np.ndarray or issubclass(kind, np.number)) and not value.dtype.hasobject:
            values = hashlib.sha256(value.tobytes()).hexdigest()
            return kind.__name__, str(value.dtype), value.shape, value.strides, values
        if kind in (PosixPath, PurePosixPath):
            self._holds.add("Path")
            return kind.__name__, str(value)
        if issubclass(kind, logging.Logger):
            self._holds.add("logger")
            return "logger", value.name
        if kind.__name__ == "_lru_cache_wrapper":
            return "memoized", self._memoized(value)
        if f"{kind.__module__}.{kind.__name__}" == "packaging.version.Version":
            return "version", str(value)
        return self._instance(value)

    def _function(self, function: FunctionType) -> object:
        code = function.__code__
        name = f"{defining_module(function)}.{code.co_qualname}"
        if function is torch.load:
            return self._trusted(name), self._refer(_safe_globals())
        if self._goes_by_name(name):
            return self._trusted(name), self._refer(tuple(closure_of(function).values()))
        codes, values, outside = list(codes_in(code)), [], self._origin
        self.codes += codes
        # What stands in the way inside Python's own library is blamed on the line that led there.
        is_users = is_users_file(code.co_filename)
        for use in self._uses_of(function):
            if is_users:
                self._origin = origin_in(code, use.line, use.name)
            if obstacle := self._obstacle_in(use, name):
                raise self._origin.uncacheable(obstacle) if is_users else self._cannot_follow(name)
            if use.kind == "value":
                values.append(self._refer(use.value))
            elif use.kind == "attribute":
                self.names.add(use.name)
                for kind, attributes in self._trust.ways_out.items():
                    if use.name in attributes:
                        self._ways_out.setdefault(kind, self._origin._replace(name=use.name))
        self._origin = origin_in(code, code.co_firstlineno) if is_users else outside
        # A function may write to a variable of its closure that it never reads.
        closure = closure_of(function)
        cells = [v for n, v in closure.items() if type(v) is not ModuleType and n != "__class__"]
        state = (function.__defaults__, function.__kwdefaults__, *vars(function).items(), *cells)
        parts = self._refer((*map(without_lines, codes), state))
        return name, _how_dynamo_traces(function), values, parts

    def _memoized(self, function: Any) -> object:
        """Its results may stem from a state that is gone."""
        return self._trusted(f"{function.__module__}.{function.__qualname__}")

    def _goes_by_name(self, name: str) -> bool:
        """Whether the function is not looked into. `_trusted` may still refuse it."""
        return is_upstreams(name) or self._trust.knows(name)

    def _uses_of(self, function: FunctionType) -> Iterator[Use]:
        return uses_of(function)

    def _obstacle_in(self, use: Use, function: str) -> str | None:
        if use.kind == "obstacle":
            return use.name
        if use.kind == "import" and not self._trust.lets_import(use.name):
            return f"imports {use.name} as it runs"
        if use.kind == "attribute":
            # Through `__dict__`, `__class__` and the like, code can read what it does not name.
            is_special = use.name.endswith("__") and use.name != "__init__"
            return f"reads .{use.name}" if is_special else None
        # A function says where it is defined. A flag of upstream's does not.
        name, is_flag = use.name_in_module or "", not callable(use.value)
        if is_flag and is_upstreams(name) and not self._trust.knows(name):
            return f"reads {use.name}"
        return None

    def _class(self, cls: type) -> object:
        name = self._followed_class(cls)
        if self._trust.knows(name):
            return self._trusted(name)
        bases = [self._number(base) for base in cls.__bases__]
        members = [self._member(cls, attribute, value) for attribute, value in _members_of(cls)]
        return name, _how_dynamo_traces(cls), bases, members

    def _member(self, owner: Any, attribute: str, value: object) -> object:
        found_at, self._origin = self._origin, self._origin_of(owner, attribute)
        described = self._refer((attribute, value))
        self._origin = found_at
        return described

    def _followed_class(self, cls: type) -> str:
        """The class's name, provided that its name or its attributes say all about the class."""
        name = f"{cls.__module__}.{cls.__qualname__}"
        if self._trust.knows(name):
            return name
        own = vars(cls)
        is_opaque = cls.__flags__ & _WRITTEN_IN_C or own.get("__slots__")
        is_tools = is_upstreams(name) or name.startswith("pytest_delegation.")
        is_ordinary = type(cls) in (type, ABCMeta, enum.EnumType) and "__getattribute__" not in own
        if is_opaque or is_tools or not is_ordinary:
            raise self._cannot_follow(name)
        return name

    def _tensor(self, tensor: Tensor) -> object:
        if not is_plain(tensor):
            raise self._origin.uncacheable("holds a tensor that is not a plain one on the CPU")
        storage = tensor.untyped_storage().data_ptr()
        shared = self._storages.setdefault(storage, len(self._storages))
        view = (shared, tensor.stride(), tensor.storage_offset())
        kind = (type(tensor).__name__, tensor.requires_grad, tensor.is_leaf)
        return digest(tensor), view, kind, self._refer(tuple(vars(tensor).items()))

    def _instance(self, value: Any) -> object:
        kind = type(value)
        name, is_users = self._followed_kinds.get(kind) or self._followed_kind(kind)
        described = [self._number(kind), self._refer(_items_of(value))]
        attributes = dict(call_out(vars, value)) if kind.__dictoffset__ else {}
        if issubclass(kind, enum.Enum):
            # The rest is the enum module's bookkeeping.
            attributes = {key: each for key, each in attributes.items() if not key.endswith("_")}
            attributes |= {"_name_": value._name_, "_value_": value._value_}
        no_settings = _no_settings_of(kind) if name.startswith("executorch.") else ()
        found_at = self._origin
        for attribute, each in attributes.items():
            if is_users and not found_at.line:
                self._origin = self._origin_of(kind, attribute)
            if attribute not in no_settings:
                described.append(self._refer((attribute, each)))
        return described

    def _followed_kind(self, kind: type) -> tuple[str, bool]:
        """The name of a class whose instances can be described, and whether it is the user's."""
        name = self._followed_class(kind)
        if self._lacks_its_state(kind):
            raise self._cannot_follow(name)
        self._followed_kinds[kind] = name, not self._trust.knows(name)
        return self._followed_kinds[kind]

    def _lacks_its_state(self, kind: type) -> bool:
        return hides_state(kind)

    def _origin_of(self, owner: Any, attribute: str) -> Origin:
        module = str(getattr(owner, "__module__", ""))
        is_better = not (self._origin.line or module.partition(".")[0] in sys.stdlib_module_names)
        return Origin(f"{owner.__name__}.{attribute}") if is_better else self._origin

    def _trusted(self, name: str) -> str:
        if not self._trust.knows(name):
            raise self._cannot_follow(name)
        if name == "logging.getLogger" or name.startswith("pathlib."):
            self._holds.add("Path" if name.startswith("pathlib.") else "logger")
        return name

    def _cannot_follow(self, name: str) -> Uncacheable:
        """`name` is the full name of what was met. The line that led to it may have another."""
        origin = self._origin
        if origin.name is None:
            short = name.rpartition("<locals>.")[2]
            return origin.uncacheable(f"holds something that the cache cannot follow ({short})")
        if _ENVIRONMENT.fullmatch(origin.name):
            return origin.uncacheable("reads the environment")
        return origin.uncacheable(f"uses {origin.name}, which the cache cannot follow")


def defining_module(function: FunctionType) -> str:
    """Not its `__module__`, which a decorator copies from the function that it wraps."""
    return str(function.__globals__.get("__name__"))


def _members_of(cls: type) -> Iterator[tuple[str, object]]:
    """What the class's author has written, without Python's own bookkeeping."""
    members = dict(cls.__members__) if issubclass(cls, enum.Enum) else {}
    yield from members.items()
    for attribute, value in vars(cls).items():
        is_method = type(value) in (FunctionType, staticmethod, classmethod)
        is_bookkeeping = str(attribute).endswith("__") and not is_method
        is_bookkeeping |= dataclasses.is_dataclass(cls) and _is_generated(value)
        if issubclass(cls, enum.Enum):
            is_bookkeeping |= _is_of_every_enum(attribute, value) or attribute in members
        if not is_bookkeeping and attribute != "_abc_impl":
            yield attribute, value
    if "__dataclass_params__" in vars(cls):
        yield "__dataclass_fields__", _fields_of(cls)


def _safe_globals() -> tuple[object, ...]:
    """The user's classes and functions that `torch.load` may call, though no code names them."""
    allowed = (each[0] if type(each) is tuple else each for each in get_safe_globals())
    own = (each for each in allowed if not is_of_a_tool(str(getattr(each, "__module__", ""))))
    return tuple(sorted(own, key=lambda each: repr(getattr(each, "__qualname__", ""))))


def hides_state(kind: type) -> bool:
    """Whether its instances hold more than their items and their `__dict__`."""
    is_opaque = issubclass(kind, (*PLAIN_TYPES, set, ModuleType, partial, BaseException))
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    has_parts = issubclass(kind, list | tuple | dict) or kind.__dictoffset__ != 0
    return (is_opaque and not issubclass(kind, enum.Enum)) or has_slots or not has_parts


def _no_settings_of(kind: type) -> tuple[str, ...]:
    """The attributes that ExecuTorch itself sets on a pass."""
    if kind.__name__ == "MemoryPlanningPass":
        # The field is copied from the config at each use, and all configs share one default pass.
        return ("enable_non_cpu_memory_planning",)
    return ("interpreter", "tracer", "fake_tensor_mode") if hasattr(kind, "ExportTracer") else ()


def _items_of(value: Any) -> tuple[object, ...]:
    """The items as they are stored. A subclass's own methods might load or compute them."""
    kind = next((k for k in (OrderedDict, dict, list, tuple) if issubclass(type(value), k)), None)
    items = tuple(kind.__iter__(value)) if kind else ()
    is_mapping = kind in (OrderedDict, dict)
    return tuple((key, dict.__getitem__(value, key)) for key in items) if is_mapping else items


def _is_generated(method: object) -> bool:
    """Whether the dataclasses module has written it, from the fields."""
    function = getattr(method, "__wrapped__", method) if type(method) is FunctionType else None
    if type(function) is not FunctionType:
        return False
    is_its_own = function.__globals__.get("__name__") == "dataclasses"
    return is_its_own or function.__code__.co_filename == "<string>"


def _fields_of(cls: Any) -> tuple[object, ...]:
    """All that the generated methods of a dataclass depend on."""
    settings = ("name", "default", "default_factory", "init", "repr", "hash", "compare", "kw_only")
    values = (
        getattr(each, name) for each in cls.__dataclass_fields__.values() for name in settings
    )
    given = ("missing" if value is dataclasses.MISSING else value for value in values)
    return repr(cls.__dataclass_params__), *given


def _is_of_every_enum(attribute: str, value: object) -> bool:
    """Whether the enum module has put it into the class, and not the user."""
    function = getattr(value, "__func__", value)
    if isinstance(function, FunctionType):
        return function.__globals__.get("__name__") == "enum"
    return attribute.startswith("_") and attribute.endswith("_")


def _how_dynamo_traces(callee: Any) -> tuple[bool, bool]:
    """`allow_in_graph` and its opposite leave no mark on what they are given."""
    # Whoever calls them imports it. To import it here would make a rerun a third slower.
    if "torch._dynamo" not in sys.modules:
        return False, False
    from torch._dynamo.trace_rules import is_callable_allowed, is_callable_disallowed

    return is_callable_allowed(callee), is_callable_disallowed(callee)
