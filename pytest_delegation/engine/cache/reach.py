"""Describe a model or a function by all that it can reach: objects, code, and what code names."""

import weakref
from abc import ABCMeta
from collections.abc import Iterator
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .bytecode import closure_of, codes_in, reads_of, without_lines
from .fingerprint import PLAIN_TYPES, Opaque, digest
from .trusted import is_trusted, is_upstreams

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
# The methods that torch or Python call on a model, though no code of the model names them.
_CALLED_UNNAMED = {
    *(name for name in dir(nn.Module) if not name.endswith("__") and name != "extra_repr"),
    *("__call__", "__getattr__", "__getitem__", "__iter__", "__len__"),
}
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


class Reach:
    """Raises `Opaque` on meeting anything whose behaviour the digest would not pin down."""

    def __init__(self, root: object, *, only_named_methods: bool = False) -> None:
        """With `only_named_methods`, the caller must see to it that no other method runs."""
        # All that is not upstream's.
        self.codes: list[CodeType] = []
        self._objects: list[object] = []
        self._numbers: dict[int, int] = {}
        self._storages: dict[int, int] = {}
        self._unread: dict[tuple[type, str], object] = {}
        self._names = set(_CALLED_UNNAMED)
        self._only_named_methods = only_named_methods
        self.digest = digest(self._refer(root), self._descriptions())

    def _descriptions(self) -> Iterator[object]:
        done = 0
        while done < len(self._objects):
            yield self._describe(self._objects[done])
            done += 1
            if done == len(self._objects):
                # These lead to more objects, whose code may name more attributes.
                for cls, name in [key for key in self._unread if self._is_read(key[1])]:
                    yield self._refer((cls, name, self._unread.pop((cls, name))))

    def _is_read(self, attribute: str) -> bool:
        return attribute in self._names or not self._only_named_methods

    def _refer(self, value: Any) -> object:
        """A plain value as it is, and any other by its number, so that sharing shows."""
        kind = type(value)
        if kind in PLAIN_TYPES:
            return value
        if kind is tuple:
            return "tuple", [self._refer(item) for item in value]
        if kind in (set, frozenset) and all(type(item) in PLAIN_TYPES for item in value):
            return kind.__name__, sorted(map(repr, value))
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._objects)
            self._objects.append(value)
        return "object", self._numbers[id(value)]

    def _describe(self, value: Any) -> object:
        kind = type(value)
        if kind is FunctionType:
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if kind is BuiltinFunctionType:
            return _trusted(f"{value.__module__}.{value.__name__}")
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return _trusted(f"torch.ops.{value}")
        if kind in _PARTS:
            return kind.__name__, [self._refer(getattr(value, part)) for part in _PARTS[kind]]
        if kind is weakref.ref:
            return "weak", self._refer(value())
        if (kind is np.ndarray or isinstance(value, np.number)) and not value.dtype.hasobject:
            return kind.__name__, str(value.dtype), value.shape, value.strides, value.tobytes()
        if kind.__name__ == "_lru_cache_wrapper":
            return _trusted(f"{value.__module__}.{value.__qualname__}")
        return self._instance(value)

    def _function(self, function: FunctionType) -> object:
        # Not `__module__`, which a decorator copies from the function that it wraps.
        name = f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"
        if is_upstreams(name):
            return _trusted(name), self._refer(tuple(closure_of(function).values()))
        reads, codes = reads_of(function), list(codes_in(function.__code__))
        self._names |= reads.attributes
        self.codes += codes
        state = (function.__defaults__, function.__kwdefaults__, *vars(function).items())
        parts = (*map(without_lines, codes), *reads.values, state)
        return name, _how_dynamo_traces(function), self._refer(parts)

    def _class(self, cls: type) -> object:
        name = f"{cls.__module__}.{cls.__qualname__}"
        if is_trusted(name):
            return name
        hides_state = cls.__flags__ & _WRITTEN_IN_C or vars(cls).get("__slots__")
        if is_upstreams(name) or hides_state or type(cls) not in (type, ABCMeta):
            raise Opaque
        for attribute, value in vars(cls).items():
            is_bookkeeping = attribute.endswith("__") and not isinstance(value, FunctionType)
            if not is_bookkeeping and attribute != "_abc_impl":
                self._unread[cls, attribute] = value
        return name, _how_dynamo_traces(cls), self._refer(cls.__bases__)

    def _tensor(self, tensor: Tensor) -> object:
        storage = tensor.untyped_storage().data_ptr()
        shared = self._storages.setdefault(storage, len(self._storages))
        view = (shared, tensor.stride(), tensor.storage_offset())
        kind = (type(tensor).__name__, tensor.requires_grad, tensor.is_leaf)
        return tensor, view, kind, self._refer(tuple(vars(tensor).items()))

    def _instance(self, value: Any) -> object:
        is_container = isinstance(value, list | tuple | dict)
        has_dict = hasattr(value, "__dict__")
        if isinstance(value, (*PLAIN_TYPES, set, ModuleType)) or not (is_container or has_dict):
            raise Opaque
        items = (value.items() if isinstance(value, dict) else value) if is_container else ()
        attributes = vars(value).items() if has_dict else ()
        return self._refer((type(value), tuple(items), tuple(attributes)))


def _trusted(name: str) -> str:
    if not is_trusted(name):
        raise Opaque
    return name


def _how_dynamo_traces(callee: Any) -> tuple[bool, bool]:
    """`allow_in_graph` and its opposite leave no mark on what they are given."""
    # Importing it changes the warning filters, which are only restored during a check.
    from torch._dynamo.trace_rules import is_callable_allowed, is_callable_disallowed

    return is_callable_allowed(callee), is_callable_disallowed(callee)
