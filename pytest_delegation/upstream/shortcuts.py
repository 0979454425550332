"""Shortcuts that only save time. benchmarks/shortcuts.py measures each.

None changes a graph. A patch of upstream is undone on exit, and does nothing if its target has
moved, so that a new torch makes a check slower and never breaks it.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, TypeVar

from .blame import call_out
from .global_state import collecting_after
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
def shortcuts() -> Iterator[None]:
    """The shortcuts that hold for a whole case."""
    with fewer_collections(), guards_not_optimized(), operators_listed_once():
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


def forward_compiled_on_use() -> AbstractContextManager[Any]:
    """Every pass generates and compiles a `forward`, and hardly any of them is ever called."""

    def deferred(compile_forward: Callable[..., Any]) -> type:
        class Deferred:
            def __init__(self, *source: Any, **options: Any) -> None:
                self._compiled = cache(lambda: call_out(compile_forward, *source, **options))

            def __get__(self, module: object, owner: type | None = None) -> Any:
                return self._compiled().__get__(module, owner)

        return Deferred

    parameters = ["src", "globals", "co_fields"]
    return patched_if_unchanged("torch.fx.graph_module:_forward_from_src", parameters, deferred)
