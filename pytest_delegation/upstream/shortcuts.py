"""Shortcuts that only save time. benchmarks/shortcuts.py measures each.

None changes a graph. A patch of upstream is undone on exit, and does nothing if its target has
moved, so that a new torch makes a check slower and never breaks it.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, partialmethod
from types import FunctionType, SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

from .blame import call_out
from .global_state import collecting_after
from .output import muted
from .patch import patched_if_unchanged

Function = TypeVar("Function", bound=Callable[..., Any])


# Lowering allocates millions of small objects. At Python's default threshold, much of its time
# goes into looking for cycles among them.
_ALLOCATIONS_PER_COLLECTION = 700_000


def with_room_on_the_stack(function: Function) -> Function:
    """CPython maps a chunk of 16 KiB whenever a call crosses the end of one, and then unmaps it.

    Tracing does that all the time. A frame that claims 1 MiB gets a chunk with room for all others.
    """
    function.__code__ = function.__code__.replace(co_stacksize=2**17)
    return function


@contextmanager
def shortcuts(target: str) -> Iterator[None]:
    """The shortcuts that hold for a whole case."""
    with muted():
        # torchao prints when it is first imported.
        histograms = histograms_searched_in_numpy()
    with (
        fewer_collections(),
        guards_not_optimized(),
        operators_listed_once(),
        fake_results_kept(target),
        histograms,
    ):
        yield


def fewer_collections() -> AbstractContextManager[None]:
    return collecting_after(_ALLOCATIONS_PER_COLLECTION)


@contextmanager
def guards_not_optimized() -> Iterator[None]:
    """Dynamo optimizes the Python code of its guards, which export then throws away."""
    with (
        patched_if_unchanged(
            "torch._dynamo.guards:PyExprCSEPass.count",
            ["self", "exprs"],
            lambda _: lambda self, exprs: None,
        ),
        patched_if_unchanged(
            "torch._dynamo.guards:PyExprCSEPass.replace",
            ["self", "expr"],
            lambda _: lambda self, expr: ([], expr),
        ),
    ):
        yield


def operators_listed_once() -> AbstractContextManager[Any]:
    """Each decomposition has torch load all composite operators, once for every namespace.

    Loading them again changes nothing until more are registered, which comes with an import.
    """

    def once_per_import(load_operators: Callable[[], None]) -> Callable[[], None]:
        load = cache(lambda module_count: call_out(load_operators))
        return lambda: load(len(sys.modules))

    return patched_if_unchanged("torch._export.utils:_materialize_cpp_cia_ops", [], once_per_import)


# What `GraphModule.recompile` makes.
_GENERATED = ("forward", "_code", "_lineno_map", "_prologue_start")


def forward_compiled_on_use() -> AbstractContextManager[Any]:
    """Every pass generates and compiles a `forward`, and hardly any of them is ever called.

    Dynamo cannot trace a module that has yet to compile its own, so export must stay outside.
    """

    def deferring(recompile: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def defer(module: Any) -> Any:
            if tree := getattr(module.graph._codegen, "pytree_info", None):
                module._in_spec, module._out_spec = tree.in_spec, tree.out_spec
            code = _DeferredCode(cache(lambda: call_out(recompile, module)))
            for name in _GENERATED:
                vars(module).pop(name, None)
                # Each `GraphModule` has a class of its own.
                setattr(type(module), name, _DeferredAttribute(code, module, name))
            type(module).__reduce__ = partialmethod(_reduced, code)  # type: ignore[assignment]
            module._recompile_submodules()
            return code

        return defer

    return patched_if_unchanged("torch.fx.graph_module:GraphModule.recompile", ["self"], deferring)


@dataclass(frozen=True)
class _DeferredCode:
    generate: Callable[[], Any]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.generate(), name)


def _reduced(module: Any, code: _DeferredCode) -> Any:
    """Pickling takes the code from the module's `__dict__`."""
    code.generate()
    return super(type(module), module).__reduce__()


@dataclass(frozen=True)
class _DeferredAttribute:
    code: _DeferredCode
    module: Any
    name: str

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        # Generating the code puts the real attribute in front of this one.
        self.code.generate()
        is_on_the_class = instance is None and self.name == "forward"
        return getattr(type(self.module) if is_on_the_class else self.module, self.name)


# The shape of such an op's result depends only on its arguments and on the target.
_PURE_NAMESPACES = ("quantized_decomposed", "dim_order_ops", "tosa")
_fake_results: defaultdict[str, dict[object, object]] = defaultdict(dict)


@contextmanager
def fake_results_kept(target: str) -> Iterator[None]:
    """Each pass traces every op again, and torch keeps the fake results of its own ops only."""

    def also_for_upstreams_ops(validate: Callable[..., None]) -> Callable[..., None]:
        def validate_others(mode: Any, func: Any, args: Any, kwargs: Any) -> None:
            if func.namespace not in _PURE_NAMESPACES:
                validate(mode, func, args, kwargs)

        return validate_others

    with (
        patched_if_unchanged(
            "torch._subclasses.fake_tensor:FakeTensorMode._validate_cache_key",
            ["self", "func", "args", "kwargs"],
            also_for_upstreams_ops,
        ),
        # A TOSA op also checks its arguments against the target, so targets share no results.
        patched_if_unchanged(
            "torch._subclasses.fake_tensor:FakeTensorMode.cache",
            None,
            lambda _: _fake_results[target],
        ),
    ):
        yield


def histograms_searched_in_numpy() -> AbstractContextManager[Any]:
    """The observer walks its cumulative sums one by one, which is slow for a tensor.

    NumPy 2 compares a float32 with a Python float as torch does, so the search ends alike.
    """

    def cumsum(histogram: Tensor, dim: int) -> Any:
        return torch.cumsum(histogram, dim).numpy()

    def on_arrays(search: FunctionType) -> FunctionType:
        torch_for_it = SimpleNamespace(**{**vars(torch), "cumsum": cumsum})
        return FunctionType(search.__code__, search.__globals__ | {"torch": torch_for_it})

    return patched_if_unchanged(
        "torchao.quantization.pt2e.observer:HistogramObserver._non_linear_param_search",
        ["self"],
        on_arrays,
    )
