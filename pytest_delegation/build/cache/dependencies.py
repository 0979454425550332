"""Describe what export would be given, without exporting.

Two descriptions back each other up. One is all that the model can reach, which covers every branch
of its code. The other is one eager run, which shows whatever else took part.
"""

import dataclasses
import enum
import hashlib
import linecache
import logging
import re
import sys
import weakref
from abc import ABCMeta
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PosixPath, PurePosixPath
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.serialization import get_safe_globals
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

from ...core.errors import Uncacheable
from ...execute.graphs.method import MethodOf
from ...execute.graphs.sources import Frame, is_users_file, users_site
from ...model.example import Inputs
from ...model.model import in_eval_mode
from ...upstream.blame import call_out
from ...upstream.global_state import collecting_after, seed_all
from ...upstream.opened_files import is_of_a_tool
from .bytecode import Use, closure_of, codes_in, require_tested_python, uses_of, without_lines
from .fingerprint import (
    PLAIN_TYPES,
    Origin,
    digest,
    is_plain,
    origin_in,
    require_dense,
)
from .trusted import MODEL, Trust, is_upstreams

# The key has the versions of these packages, so their code need not be followed.
_KNOWN_PACKAGES = {"torch", "pytest_delegation", *sys.stdlib_module_names}


def describe_model(
    model: nn.Module, example: Inputs, root: Path, lowered_by: "Dependencies | None" = None
) -> str:
    """Runs `model`, which may change it. Raises if the description would not pin down its graph.

    `lowered_by` is the reach of the user's `lower` function, which may call any of its methods.
    """
    inside: object = model
    named = []
    if isinstance(model, MethodOf):
        # The wrapper is our own code, so it is the model inside that is followed.
        inside, named = (model.whole, model.method, model.written_back), [model.method]
    reach = Dependencies(inside, only_named_methods=True, named=named, caller=lowered_by)
    if lowered_by and model.training:
        # A `lower` function usually sets eval mode itself, and the model may not run without it.
        model = in_eval_mode(model)
    seed_all()
    with torch.no_grad(), _attention_unfused(), _OpsNoted() as noted, _code_noted() as ran:
        outputs, structure = tree_flatten(example.pass_to(model))
    # Code ran that the model does not reach, such as a global hook or a patched method of torch.
    reached = set(reach.codes)
    if code := next((each for each in ran if each not in reached), None):
        origin = origin_in(code, code.co_firstlineno)
        raise origin.uncacheable("runs with the model, though no code of the model names it")
    # Findings quote the source. Once a line has moved, the key after export finds it again.
    codes = [*reach.codes, *(lowered_by.codes if lowered_by else ())]
    sources = [_source_of(code, root) for code in codes]
    return digest(reach.digest, repr(sources), "\n".join(noted.ops), outputs, str(structure))


class _OpsNoted(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: list[str] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """To hide this mode from dynamo, torch would import that. It does not run here."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "aten":
            raise Uncacheable(f"The model calls {func}, which is no op of ATen")
        result = call_out(func, *args, **kwargs or {})
        self.ops.append(f"{func}{tree_map_only(Tensor, _without_values, (args, kwargs, result))}")
        return result


def _without_values(tensor: Tensor) -> str:
    require_dense(tensor)
    return f"{tensor.dtype}{tensor.shape}{tensor.stride()}{tensor.storage_offset()}"


@contextmanager
def _attention_unfused() -> Iterator[None]:
    """The fused op skips the layer's submodules, and export does not."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@contextmanager
def _code_noted() -> Iterator[dict[CodeType, None]]:
    """Collect the code that runs, less that of torch, Python and this package."""
    # Python has room for one profiler, and the user's cannot always be put back.
    if sys.getprofile() is not None:
        raise Uncacheable("A profiler is running")
    ran: dict[CodeType, None] = {}

    def note(frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in _KNOWN_PACKAGES:
                ran[frame.f_code] = None

    # A collection would run finalizers and callbacks that have nothing to do with the model.
    with collecting_after(0):
        sys.setprofile(note)
        try:
            yield ran
        finally:
            sys.setprofile(None)


def _source_of(code: CodeType, root: Path) -> list[object]:
    file, numbers = code.co_filename, [number or 0 for _, _, number in code.co_lines()]
    linecache.checkcache(file)
    lines = range(code.co_firstlineno, max(numbers) + 1)
    return [numbers, *(users_site([Frame(file, number)], root) for number in lines)]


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
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__", "__dataclass_fields__"}
_NEVER_IN_A_CALL = ("__init_subclass__", "__class_getitem__", "__subclasshook__", "__repr__")
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
# The eager run has gradients off, and export may have them on.
_GRADIENT_STATE = ("requires_grad", "grad_fn", "is_leaf")
_ENVIRONMENT = re.compile(r"(os\.)?(environb?|getenvb?)")


class Dependencies:
    """A digest of all that an object can reach: other objects, code, and what that code names.

    Raises `Uncacheable` on meeting anything whose behaviour the digest would not pin down.
    """

    def __init__(
        self,
        root: object,
        *,
        subject: str = "The model",
        trust: Trust = MODEL,
        only_named_methods: bool = False,
        named: Iterable[str] = (),
        caller: "Dependencies | None" = None,
        known: Sequence[object] = (),
    ) -> None:
        """With `only_named_methods`, the caller must see to it that no other method runs.

        `caller` is the reach of code that gets `root` as an argument. The objects in `known` are
        told apart by their positions, and not looked into.
        """
        require_tested_python()
        # All the code that it reaches, less upstream's.
        self.codes: list[CodeType] = []
        # Whether any function or class of the user's is among it.
        self.has_users_code = False
        self._trust = trust
        self._objects: list[object] = list(known)
        self._numbers = {id(each): number for number, each in enumerate(known)}
        # Where the object that is being described was found, and the same for each of them.
        self._origin = Origin(subject)
        self._origins = [self._origin] * len(known)
        self._followed_kinds: dict[type, tuple[str, bool]] = {}
        self._storages: dict[int, int] = {}
        self._unread: dict[tuple[type, str], tuple[object, Origin]] = {}
        self._names: set[str] = {*_CALLED_UNNAMED, *named, *(caller._names if caller else ())}
        # The classes that code can get hold of, unlike those that only have instances here.
        self._constructible: set[type] = set()
        self._has_caller = caller is not None
        self._only_named_methods = only_named_methods
        # The kinds in `Trust.ways_out` that it holds, and for each a place that takes such a way.
        self._holds: set[str] = set(caller._holds if caller else ())
        self._ways_out: dict[str, Origin] = dict(caller._ways_out if caller else {})
        self.digest = digest(repr([self._refer(root), *self._descriptions(len(known))]))
        for kind, origin in self._ways_out.items():
            if kind in self._holds:
                raise origin.uncacheable(f"uses .{origin.name}, and can reach a {kind}")

    def _descriptions(self, done: int) -> Iterator[object]:
        """Each description is made of plain values alone, so that its `repr` says all."""
        while done < len(self._objects):
            self._origin = self._origins[done]
            yield self._describe(self._objects[done])
            done += 1
            if done == len(self._objects):
                # These lead to more objects, whose code may name more attributes.
                for cls, name in [key for key in self._unread if self._is_read(*key)]:
                    value, self._origin = self._unread.pop((cls, name))
                    if type(value) is classmethod:
                        self._constructible.add(cls)
                    yield self._number(cls), name, self._refer(value)

    def _is_read(self, cls: type, attribute: str) -> bool:
        if not (self._has_caller and attribute.endswith("__")):
            return attribute in self._names or not self._only_named_methods
        # No run shows which special methods a caller sets off. To make an object takes its class.
        if attribute in _CONSTRUCTORS:
            return any(cls in each.__mro__ for each in self._constructible)
        return attribute not in _NEVER_IN_A_CALL

    def _refer(self, value: Any) -> object:
        """A plain value as it is, and any other by its number, so that sharing shows."""
        kind = type(value)
        if kind in PLAIN_TYPES:
            return value
        if kind is tuple:
            return "tuple", [self._refer(item) for item in value]
        if kind in (set, frozenset) and all(type(item) in PLAIN_TYPES for item in value):
            return kind.__name__, sorted(map(repr, value))
        if issubclass(kind, type):
            self._constructible.add(value)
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
        if kind in (logging.Logger, logging.RootLogger):
            self._holds.add("logger")
            return "logger", value.name
        if kind.__name__ == "_lru_cache_wrapper":
            return self._trusted(f"{value.__module__}.{value.__qualname__}")
        if f"{kind.__module__}.{kind.__name__}" == "packaging.version.Version":
            return "version", str(value)
        return self._instance(value)

    def _function(self, function: FunctionType) -> object:
        code = function.__code__
        # Not `__module__`, which a decorator copies from the function that it wraps.
        name = f"{function.__globals__.get('__name__')}.{code.co_qualname}"
        if function is torch.load:
            return self._trusted(name), self._refer(_safe_globals())
        if is_upstreams(name) or self._trust.knows(name):
            return self._trusted(name), self._refer(tuple(closure_of(function).values()))
        codes, values, outside = list(codes_in(code)), [], self._origin
        self.codes += codes
        self.has_users_code = True
        # What stands in the way inside Python's own library is blamed on the line that led there.
        is_users = is_users_file(code.co_filename)
        for use in uses_of(function):
            if is_users:
                self._origin = origin_in(code, use.line, use.name)
            if obstacle := self._obstacle_in(use):
                raise self._origin.uncacheable(obstacle) if is_users else self._cannot_follow(name)
            if use.kind == "value":
                values.append(self._refer(use.value))
            elif use.kind == "attribute":
                self._names.add(use.name)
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

    def _obstacle_in(self, use: Use) -> str | None:
        if use.kind == "obstacle":
            return use.name
        if use.kind == "import" and not self._trust.lets_import(use.name):
            return f"imports {use.name} as it runs"
        if use.kind == "attribute":
            # Through `__dict__`, `__class__` and the like, code can read what it does not name.
            is_special = use.name.endswith("__") and use.name != "__init__"
            return f"reads .{use.name}" if is_special or use.name in _GRADIENT_STATE else None
        # A function says where it is defined. A flag, such as that of `is_exporting`, does not.
        name, is_flag = use.name_in_module or "", not callable(use.value)
        if is_flag and is_upstreams(name) and not self._trust.knows(name):
            return f"reads {use.name}"
        return None

    def _class(self, cls: type) -> object:
        name = self._followed_class(cls)
        if self._trust.knows(name):
            return self._trusted(name)
        self.has_users_code = True
        members = dict(cls.__members__) if issubclass(cls, enum.Enum) else {}
        for attribute, value in vars(cls).items():
            is_method = type(value) in (FunctionType, staticmethod, classmethod)
            is_bookkeeping = str(attribute).endswith("__") and not is_method
            is_bookkeeping |= dataclasses.is_dataclass(cls) and _is_generated(value)
            if issubclass(cls, enum.Enum):
                is_bookkeeping |= _is_of_every_enum(attribute, value) or attribute in members
            if not is_bookkeeping and attribute != "_abc_impl":
                self._unread[cls, attribute] = value, self._origin_of(cls, attribute)
        if "__dataclass_params__" in vars(cls):
            self._unread[cls, "__dataclass_fields__"] = _fields_of(cls), self._origin
        bases = [self._number(base) for base in cls.__bases__]
        return name, _how_dynamo_traces(cls), bases, self._refer(tuple(members.items()))

    def _followed_class(self, cls: type) -> str:
        """The class's name, provided that its name or its attributes say all about the class."""
        name = f"{cls.__module__}.{cls.__qualname__}"
        if self._trust.knows(name):
            return name
        own = vars(cls)
        hides_state = cls.__flags__ & _WRITTEN_IN_C or own.get("__slots__")
        is_tools = is_upstreams(name) or name.startswith("pytest_delegation.")
        is_ordinary = type(cls) in (type, ABCMeta, enum.EnumType) and "__getattribute__" not in own
        if hides_state or is_tools or not is_ordinary:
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
        is_container, has_dict = issubclass(kind, list | tuple | dict), kind.__dictoffset__ != 0
        items = call_out(_items_of, value) if is_container else ()
        described = [self._number(kind), self._refer(items)]
        attributes = dict(call_out(vars, value)) if has_dict else {}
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
        if _hides_state(kind):
            raise self._cannot_follow(name)
        self._followed_kinds[kind] = name, not self._trust.knows(name)
        return self._followed_kinds[kind]

    def _origin_of(self, cls: type, attribute: str) -> Origin:
        is_pythons = str(cls.__module__).partition(".")[0] in sys.stdlib_module_names
        is_better = not (self._origin.line or is_pythons)
        return Origin(f"{cls.__name__}.{attribute}") if is_better else self._origin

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


def _safe_globals() -> tuple[object, ...]:
    """The user's classes and functions that `torch.load` may call, though no code names them."""
    allowed = (each[0] if type(each) is tuple else each for each in get_safe_globals())
    own = (each for each in allowed if not is_of_a_tool(str(getattr(each, "__module__", ""))))
    return tuple(sorted(own, key=lambda each: repr(getattr(each, "__qualname__", ""))))


def _hides_state(kind: type) -> bool:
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


def _items_of(container: Any) -> tuple[object, ...]:
    return tuple(container.items() if isinstance(container, dict) else container)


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
