"""Describe what export would be given, without exporting.

Two descriptions back each other up. One is all that the model can reach, which covers every branch
of its code. The other is one eager run, which shows whatever else took part.
"""

import builtins
import dis
import linecache
import re
import sys
import weakref
from abc import ABCMeta
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

from ..graphs.method import MethodOf
from ..graphs.sources import Frame, users_site
from ..inputs.example import Inputs
from ..isolation.global_state import collecting_after, seed_all
from .fingerprint import PLAIN_TYPES, Opaque, digest

# The key has the versions of these packages, so their code need not be followed.
_KNOWN_PACKAGES = {"torch", "pytest_delegation", *sys.stdlib_module_names}


def describe_model(model: nn.Module, example: Inputs, root: Path) -> str:
    """Runs `model`, which may change it. Raises if the description would not pin down its graph."""
    if isinstance(model, MethodOf):
        # The wrapper is our own code, so it is the model inside that is followed.
        inside = model.whole, model.method, model.written_back
        reach = Reach(inside, only_named_methods=True, named=[model.method])
    else:
        reach = Reach(model, only_named_methods=True)
    seed_all()
    with torch.no_grad(), _attention_unfused(), _OpsNoted() as noted, _code_noted() as ran:
        outputs, structure = tree_flatten(example.pass_to(model))
    # Code ran that the model does not reach, such as a global hook or a patched method of torch.
    if not ran.issubset(reach.codes):
        raise Opaque
    # Findings quote the source. Once a line has moved, the key after export finds it again.
    sources = [_source_of(code, root) for code in reach.codes]
    return digest(reach.digest, sources, noted.ops, outputs, str(structure))


class _OpsNoted(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "aten":
            raise Opaque
        result = func(*args, **kwargs or {})
        self.ops.append(f"{func}{tree_map_only(Tensor, _without_values, (args, kwargs, result))}")
        return result


def _without_values(tensor: Tensor) -> str:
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
def _code_noted() -> Iterator[set[CodeType]]:
    """Collect the code that runs, less that of torch, Python and this package."""
    # Python has room for one profiler, and the user's cannot always be put back.
    if sys.getprofile() is not None:
        raise Opaque
    ran: set[CodeType] = set()

    def note(frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in _KNOWN_PACKAGES:
                ran.add(frame.f_code)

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
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


class Reach:
    """A digest of all that an object can reach: other objects, code, and what that code names.

    Raises `Opaque` on meeting anything whose behaviour the digest would not pin down.
    """

    def __init__(
        self, root: object, *, only_named_methods: bool = False, named: Iterable[str] = ()
    ) -> None:
        """With `only_named_methods`, the caller must see to it that no other method runs."""
        # All the code that it reaches, less upstream's.
        self.codes: list[CodeType] = []
        self._objects: list[object] = []
        self._numbers: dict[int, int] = {}
        self._storages: dict[int, int] = {}
        self._unread: dict[tuple[type, str], object] = {}
        self._names = {*_CALLED_UNNAMED, *named}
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


# What a Python function can read, in all its branches, whether they run or not.

_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
# The eager run has gradients off, and export may have them on.
_GRADIENT_STATE = ("requires_grad", "grad_fn", "is_leaf")


@dataclass
class Reads:
    # Its globals and closure. For `module.name`, that name's value.
    values: list[object] = field(default_factory=list)
    # The attributes that it asks of any object.
    attributes: set[str] = field(default_factory=set)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of its lambdas, comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def without_lines(code: CodeType) -> tuple[object, ...]:
    return (
        (code.co_qualname, code.co_code, code.co_exceptiontable, code.co_flags),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
        (code.co_names, code.co_varnames, code.co_cellvars, code.co_freevars),
        tuple(constant for constant in code.co_consts if not isinstance(constant, CodeType)),
    )


def closure_of(function: FunctionType) -> dict[str, object]:
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # A cell is empty until its variable is assigned.
        with suppress(ValueError):
            closure[name] = cell.cell_contents
    return closure


def reads_of(function: FunctionType) -> Reads:
    """Raises `Opaque` if the code could read more than it names."""
    closure = closure_of(function)
    reads = Reads([value for value in closure.values() if not isinstance(value, ModuleType)])
    for code in codes_in(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for position, step in enumerate(steps):
            name, following = step.argval, steps[position + 1 :]
            if _is_unsafe(step, following):
                raise Opaque
            if step.opname in _LOADS_ATTRIBUTE:
                reads.attributes.add(name)
            elif step.opname == "LOAD_GLOBAL":
                scope = function.__globals__ if name in function.__globals__ else vars(builtins)
                reads.values.append(_past_modules(scope[name], following))
            elif step.opname == "LOAD_DEREF" and isinstance(closure.get(name), ModuleType):
                reads.values.append(_past_modules(closure[name], following))
    return reads


def _is_unsafe(step: dis.Instruction, following: list[dis.Instruction]) -> bool:
    if step.opname in _LOADS_ATTRIBUTE:
        # Through `__dict__`, `__class__` and the like, code can read what it does not name.
        is_special = step.argval.endswith("__") and step.argval != "__init__"
        return is_special or step.argval in _GRADIENT_STATE
    if step.opname == "PUSH_EXC_INFO":
        # What raises under export need not raise in an eager run. A `with` block catches nothing.
        return following[0].opname != "WITH_EXCEPT_START"
    if step.opname == "IMPORT_NAME":
        # A quantizer function often imports its tools itself, to keep collection quick.
        statement = takewhile(lambda s: s.opname.startswith(("IMPORT_FROM", "STORE_")), following)
        names = [f"{step.argval}.{s.argval}" for s in statement if s.opname == "IMPORT_FROM"]
        return not (names and all(map(is_for_quantizing, names)))
    return step.opname in ("STORE_GLOBAL", "LOAD_NAME")


def _past_modules(value: object, following: list[dis.Instruction]) -> object:
    for step in takewhile(lambda step: step.opname in _LOADS_ATTRIBUTE, following):
        if not isinstance(value, ModuleType):
            break
        name, value = f"{value.__name__}.{step.argval}", getattr(value, step.argval)
        # A function says where it is defined. A flag, such as that of `is_exporting`, does not.
        is_flag = not (callable(value) or isinstance(value, ModuleType))
        if is_flag and is_upstreams(name) and not is_trusted(name):
            raise Opaque
    return value


# The functions and classes that a key may know by name alone. The versions of the tools say what
# each does. None reads a file or the environment, looks up a name that it is given as text, or
# tells export from an eager run.

_UPSTREAM = ("torch", "torchao", "executorch")
_QUANTIZERS = r"(torchao|executorch)\..*quantiz.*"
_BUILTINS = (
    "abs all any bool dict divmod enumerate filter float int isinstance iter len list map max min "
    "next object pow range reversed round set slice sorted str sum super tuple zip"
)
_TRUSTED = (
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
    rf"builtins\.({'|'.join(_BUILTINS.split())}|\w*(Error|Exception))",
    r"(math|itertools|_operator)\.\w+",
    r"abc\.ABC|typing\.Generic|collections\.OrderedDict|functools\.partial",
    r"types\.SimpleNamespace|argparse\.Namespace",
)
_IS_TRUSTED = re.compile("|".join(_TRUSTED))


def is_trusted(name: str) -> bool:
    """`name` is dotted, and starts with the module that defines the thing."""
    return bool(_IS_TRUSTED.fullmatch(name))


def is_upstreams(name: str) -> bool:
    return name.partition(".")[0] in _UPSTREAM


def is_for_quantizing(name: str) -> bool:
    return bool(re.fullmatch(_QUANTIZERS, name))
