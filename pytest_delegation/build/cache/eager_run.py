"""Describe what export would be given, without exporting.

One eager run shows what the model really does, whatever its code looks like. Export can still take
a branch that the run did not, so the key also has the state and the code that such a branch can
reach.
"""

import copyreg
import io
import linecache
import logging
import os
import sys
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten
from torch.utils.weak import WeakIdKeyDictionary

from ...core.errors import Uncacheable
from ...execute.graphs.method import MethodOf
from ...execute.graphs.sources import Frame, users_site
from ...model.example import Inputs
from ...model.model import in_eval_mode, private_copy
from ...upstream.blame import call_out
from ...upstream.global_state import collecting_after, seed_all
from ...upstream.opened_files import is_of_a_tool
from .bytecode import Use, codes_in, uses_of, without_lines
from .dependencies import Dependencies, defining_module, hides_state
from .fingerprint import PLAIN_TYPES, digest, is_plain, library_version
from .trusted import EXPORT_FUNCTION, NOTHING


def describe_model(
    model: nn.Module, example: Inputs, root: Path, lowered_by: Dependencies | None = None
) -> str:
    """Raises if the description would not pin down the model's graph.

    `lowered_by` is the reach of the user's `lower` function, which may call any of its methods.
    """
    imported = len(sys.modules)
    run = _observed(model, example, sets_eval_mode=lowered_by is not None)
    if len(sys.modules) != imported:
        # An import runs code that the next run of the same model would not.
        run = _observed(model, example, sets_eval_mode=lowered_by is not None)
    # The wrapper is our own code, so it is the model inside that is followed.
    is_wrapped = isinstance(model, MethodOf)
    reach = ModelReach(
        (model.whole, model.method, model.written_back) if is_wrapped else model, run
    )
    unobserved = lowered_by and _methods_called_by(lowered_by, reach, run)
    # Findings quote the source. Once a line has moved, the key after export finds it again.
    codes = [code for each in (reach, lowered_by, unobserved) if each for code in each.codes]
    return digest(reach.digest, unobserved and unobserved.digest, _sources(codes, root), run.trace)


def _methods_called_by(lower: Dependencies, reach: "ModelReach", run: "EagerRun") -> Dependencies:
    """No run backs up a method that only the function calls, so it is held to the same rules."""
    found, names = Dependencies(()), set[str]()
    while not names >= (named := lower.names | found.names) - {"__init__"}:
        names |= named - {"__init__"}
        methods = (each for name, each in reach.methods if name in names)
        unrun = tuple(each for each in methods if each.__code__ not in run.functions)
        found = Dependencies(unrun, trust=EXPORT_FUNCTION)
    return found


def _sources(codes: Sequence[CodeType], root: Path) -> str:
    shown = {}
    for file in {code.co_filename for code in codes}:
        linecache.checkcache(file)
        shown[file] = users_site([Frame(file, 0)], root).source
    described = []
    for code in codes:
        numbers = [number or 0 for _, _, number in code.co_lines()]
        lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : max(numbers)]
        described.append((shown[code.co_filename], numbers, lines))
    return repr(described)


# Observe the run.

_COMPILES = "The model calls torch.compile, or an op such as torch.cond that does"


@dataclass
class EagerRun:
    # The digest of its ops, of the tensors that came into it, and of its outputs.
    trace: str = ""
    # What it called, less the functions of torch, Python and this package.
    functions: dict[CodeType, FunctionType] = field(default_factory=dict)
    # The environment variables that it asked for.
    variables: set[str] = field(default_factory=set)


def _observed(model: nn.Module, example: Inputs, *, sets_eval_mode: bool) -> EagerRun:
    run = EagerRun()
    # A `lower` function usually sets eval mode itself, and the model may not run without it.
    copy = in_eval_mode(model) if sets_eval_mode and model.training else private_copy(model)
    seed_all()
    with torch.no_grad(), _attention_unfused(), _calls_noted(run):
        if sets_eval_mode:
            with suppress(NotImplementedError):  # The `eval` of a converted module raises.
                call_out(copy.eval)
        with _OpsNoted([*copy.parameters(), *copy.buffers()]) as noted:
            outputs, structure = tree_flatten(example.pass_to(copy))
    run.trace = digest("\n".join(noted.ops), outputs, str(structure))
    return run


class _OpsNoted(TorchDispatchMode):
    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: list[str] = []
        # The tensors whose values follow from the model's state and the ops so far.
        self._explained = WeakIdKeyDictionary(dict.fromkeys(weights))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """To hide this mode from dynamo, torch would import that. It does not run here."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "aten":
            raise Uncacheable(f"The model calls {func}, which is no op of ATen")
        given = self._described([args, *(kwargs or {}).items()], is_result=False)
        result = call_out(func, *args, **kwargs or {})
        self.ops.append(f"{func}{given}{self._described(result, is_result=True)}")
        return result

    def _described(self, value: Any, *, is_result: bool) -> object:
        """A tensor that comes from NumPy, a file or a global is described with its values."""
        # A pytree would do too, but under the profiler its many calls slow every rerun.
        if isinstance(value, list | tuple):
            return [self._described(each, is_result=is_result) for each in value]
        if not isinstance(value, Tensor):
            return value
        if is_result:
            self._explained[value] = None
        # `digest` refuses any tensor that is not plain, such as a lazy layer's weight.
        is_known = is_plain(value) and (is_result or value in self._explained)
        values = "" if is_known else digest(value)
        return f"{value.dtype}{value.shape}{value.stride()}{value.storage_offset()}{values}"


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
def _calls_noted(run: EagerRun) -> Iterator[None]:
    # Python has room for one profiler, and the user's cannot always be put back.
    if sys.getprofile() is not None:
        raise Uncacheable("A profiler is running")
    reads_a_variable = type(os.environ).__getitem__.__code__

    def note(frame: FrameType, event: str, argument: object) -> None:
        if event != "call":
            return
        if (code := frame.f_code).co_name == "compile_wrapper":
            # Under a dispatch mode, dynamo would give up on the code for the rest of the process.
            raise Uncacheable(_COMPILES)
        if code is reads_a_variable:
            run.variables.add(str(frame.f_locals["key"]))
        elif not is_of_a_tool(str(frame.f_globals.get("__name__"))) and code not in run.functions:
            cells = tuple(CellType(frame.f_locals.get(name)) for name in code.co_freevars)
            run.functions[code] = FunctionType(code, frame.f_globals, closure=cells)

    # A collection would run finalizers and callbacks that have nothing to do with the model.
    with collecting_after(0):
        sys.setprofile(note)
        try:
            yield
            # Python removes a profiler that has raised, and the model may have caught that.
            if sys.getprofile() is not note:
                raise Uncacheable(_COMPILES)
        finally:
            sys.setprofile(None)


# Predict what the run cannot show.


# The methods that torch calls on a model, though no code of the model names them.
_CALLED_UNNAMED = {name for name in dir(nn.Module) if name != "extra_repr"}
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__", "__dataclass_fields__"}
_NEVER_IN_A_CALL = ("__init_subclass__", "__class_getitem__", "__subclasshook__", "__repr__")
# Their state is a graph, or a whole test session.
_UNBOUNDED = ("torch.fx.", "torch.export.", "torch.jit.", "_pytest.", "pytest_delegation.plugin.")
_MOST_OBJECTS = 200_000


class ModelReach(Dependencies):
    """The model's whole state, the code that ran, and all that this code names in any branch.

    Where code looks a name up by text, the text is among its constants or in the state, so each
    such string counts as an attribute and as an environment variable that may be read.
    """

    def __init__(self, model: object, run: EagerRun) -> None:
        # The methods of its classes, with their names.
        self.methods: list[tuple[str, FunctionType]] = []
        self._run = run
        self._packages = {_package_of(defining_module(each)) for each in run.functions.values()}
        self._strings: set[str] = set()
        # The members of classes and modules that no code has named so far.
        self._unread: dict[tuple[Any, str], object] = {}
        # The classes that code can get hold of, unlike those that only have instances here.
        self._constructible: set[type] = set()
        self._libraries: set[str] = set()
        super().__init__(model, trust=NOTHING)

    def _descriptions(self, done: int) -> Iterator[object]:
        unreached = iter(self._run.functions.values())
        while done < len(self._objects):
            yield from super()._descriptions(done)
            done = len(self._objects)
            # These lead to more objects, whose code may name more attributes.
            for owner, name in [key for key in self._unread if self._is_read(*key)]:
                value = self._unread.pop((owner, name))
                if type(value) is classmethod:
                    self._constructible.add(owner)
                yield self._number(owner), super()._member(owner, name, value)
            if done == len(self._objects):
                # Code can run that the model does not reach, such as a global hook.
                reached = set(self.codes)
                yield self._refer(next((f for f in unreached if f.__code__ not in reached), None))
        yield [(name, library_version(name)) for name in sorted(self._libraries)]
        # A shell sets `_` to the command that it runs.
        named = self._strings - {"_"} if self._holds & {"environment"} else set()
        yield [
            (n, os.environ[n]) for n in sorted(os.environ.keys() & {*named, *self._run.variables})
        ]

    def _is_read(self, owner: Any, name: str) -> bool:
        if name in _CONSTRUCTORS:
            return any(owner in each.__mro__ for each in self._constructible)
        if name.endswith("__"):
            return isinstance(owner, type) and name not in _NEVER_IN_A_CALL
        return name in self.names or name in self._strings or name in _CALLED_UNNAMED

    def _refer(self, value: Any) -> object:
        if type(value) is str:
            self._strings.add(value)
        elif issubclass(type(value), type):
            self._constructible.add(value)
        if len(self._objects) > _MOST_OBJECTS:
            raise self._origin.uncacheable("reaches more objects than the cache follows")
        return super()._refer(value)

    def _describe(self, value: Any) -> object:
        kind = type(value)
        if kind in (OrderedDict, dict, nn.Parameter):
            # Most of a model's objects are these.
            return super()._describe(value)
        if value is os.environ or value is os.getenv or value is os:
            self._holds.add("environment")
            return "environment"
        if issubclass(kind, ModuleType):
            name = str(vars(value).get("__name__"))
            members = () if self._goes_by_name(name) else list(vars(value).items())
            self._unread |= {(value, attribute): each for attribute, each in members}
            return name
        if issubclass(kind, logging.Handler | io.IOBase) and kind not in (io.BytesIO, io.StringIO):
            # What a model writes changes no graph, and pytest has other streams for each test.
            return "stream"
        if kind is BuiltinFunctionType:
            return super()._describe(value), self._refer(value.__self__)
        if kind is ContextVar:
            with suppress(LookupError):
                return self._refer((value.name, value.get()))
        if kind in (set, frozenset):
            return self._refer(tuple(sorted(value, key=repr)))
        return super()._describe(value)

    def _goes_by_name(self, name: str) -> bool:
        """A library that takes no part in the run is known by its version, as the tools are."""
        if is_of_a_tool(package := _package_of(name)):
            return True
        if is_library := bool(library_version(package)):
            self._libraries.add(package)
        return is_library and package not in self._packages

    def _trusted(self, name: str) -> str:
        self._goes_by_name(name)
        return name

    def _memoized(self, function: Any) -> object:
        """The run shows the results that it has kept, and a strict export calls it anew."""
        return self._refer(function.__wrapped__)

    def _uses_of(self, function: FunctionType) -> Iterator[Use]:
        return uses_of(function, _without_importing)

    def _obstacle_in(self, use: Use, function: str) -> str | None:
        if use.kind != "import" or library_version(_package_of(function)):
            return None
        self._holds |= {"environment"} if _package_of(use.name) == "os" else set()
        is_known = self._goes_by_name(use.name) or library_version(_package_of(use.name))
        return None if is_known else f"imports {use.name} as it runs"

    def _class(self, cls: type) -> object:
        name = self._followed_class(cls)
        if not self._goes_by_name(name):
            return super()._class(cls), self._number(type(cls))
        # A method that someone has replaced may run in export alone.
        patches = [each for each in vars(cls).items() if _is_foreign_function(each[1], name)]
        return name, [self._number(base) for base in cls.__bases__], self._refer(tuple(patches))

    def _member(self, owner: Any, attribute: str, value: object) -> object:
        """What no code names is still in the key, but what that names in turn is not."""
        self._unread[owner, attribute] = value
        function = value.__func__ if type(value) in (staticmethod, classmethod) else value  # type: ignore[attr-defined]
        if type(function) is not FunctionType:
            return attribute, value if type(value) in PLAIN_TYPES else None
        self.methods.append((attribute, function))
        if library_version(_package_of(defining_module(function))):
            return attribute
        return attribute, digest(repr([*map(_sorted_code, codes_in(function.__code__))]))

    def _followed_class(self, cls: type) -> str:
        return f"{cls.__module__}.{cls.__qualname__}"

    def _lacks_its_state(self, kind: type) -> bool:
        return any(f"{each.__module__}.".startswith(_UNBOUNDED) for each in kind.__mro__)

    def _instance(self, value: Any) -> object:
        described = super()._instance(value)
        return described, self._refer(_hidden_state(value) if hides_state(type(value)) else None)


def _package_of(name: str) -> str:
    return name.partition(".")[0]


def _sorted_code(code: CodeType) -> object:
    """The order of a set of strings differs from one process to the next."""
    *parts, constants = without_lines(code)
    return parts, [sorted(map(repr, c)) if type(c) is frozenset else c for c in constants]  # type: ignore[attr-defined]


def _is_foreign_function(value: object, owner: str) -> bool:
    if type(value) is not FunctionType:
        return False
    package = _package_of(defining_module(value))
    return package != _package_of(owner) and not is_of_a_tool(package)


def _without_importing(module: ModuleType, name: str, missing: object) -> object:
    """A key must not depend on what an earlier export has imported, or left in torch's globals."""
    value, owner = vars(module).get(name, missing), str(vars(module).get("__name__"))
    is_always_there = module is os or owner.startswith("torch.nn")
    is_followed = not is_of_a_tool(owner) or type(value) is ModuleType or is_always_there
    return value if is_followed or _is_foreign_function(value, owner) else missing


def _hidden_state(value: Any) -> object:
    """What a copy of it would get. A lock or an open file has nothing that export could read."""
    try:
        reduce = copyreg.dispatch_table.get(type(value), lambda it: it.__reduce_ex__(4))
        reduced = call_out(reduce, value)
    except TypeError:
        return getattr(value, "__dict__", None)
    parts = (reduced,) if isinstance(reduced, str) else reduced
    return tuple(tuple(each) if isinstance(each, Iterator) else each for each in parts)
