"""Patches of upstream that only save time. benchmarks/shortcuts.py measures each.

None changes a graph, and each is undone on exit. One whose target has moved does nothing, so that
a new torch makes a check slower and never breaks it.
"""

import hashlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ..isolation.blame import call_out
from ..isolation.garbage import collecting_after

# The quantization range that was chosen for each state of an observer.
KnownRanges = dict[tuple[object, ...], tuple[Tensor, ...]]

# Lowering allocates millions of small objects. At Python's default threshold, much of its time
# goes into looking for cycles among them.
_ALLOCATIONS_PER_COLLECTION = 700_000


def fewer_collections() -> AbstractContextManager[None]:
    return collecting_after(_ALLOCATIONS_PER_COLLECTION)


@contextmanager
def guards_not_optimized() -> Iterator[None]:
    """Dynamo optimizes the Python code of its guards, which export then throws away."""
    optimizer = "torch._dynamo.guards:PyExprCSEPass"
    with (
        _replaced(optimizer, "count", ["self", "exprs"], lambda _: lambda self, exprs: None),
        _replaced(optimizer, "replace", ["self", "expr"], lambda _: lambda self, expr: ([], expr)),
    ):
        yield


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
    return _replaced("torch.fx.graph_module", "_forward_from_src", parameters, deferred)


def range_searches_kept(known: KnownRanges) -> AbstractContextManager[Any]:
    """An observer's search for its range is slow, and most layouts give it the same histogram."""

    def once(search: Callable[[Any], tuple[Tensor, ...]]) -> Callable[[Any], tuple[Tensor, ...]]:
        def search_once(observer: Any) -> tuple[Tensor, ...]:
            # A subclass may read state of its own.
            if not type(observer).__module__.startswith("torchao."):
                return call_out(search, observer)
            key = _state_of(observer)
            if key not in known:
                known[key] = tuple(end.clone() for end in call_out(search, observer))
            return tuple(end.clone() for end in known[key])

        return search_once

    observer = "torchao.quantization.pt2e.observer:HistogramObserver"
    return _replaced(observer, "_non_linear_param_search", ["self"], once)


def _state_of(observer: torch.nn.Module) -> tuple[object, ...]:
    plain = int | float | str | torch.dtype
    settings = [item for item in vars(observer).items() if isinstance(item[1], plain)]
    buffers = [
        (name, buffer.dtype, hashlib.sha256(buffer.double().numpy().tobytes()).digest())
        for name, buffer in observer.named_buffers()
    ]
    return type(observer), torch.get_default_dtype(), *settings, *buffers


def _replaced(
    owner_name: str, name: str, parameters: list[str], replacement_for: Callable[[Any], Any]
) -> AbstractContextManager[Any]:
    """Replace a function, provided that it is where it was and has the parameters that it had."""
    try:
        owner = pkgutil.resolve_name(owner_name)
        original = getattr(owner, name)
        is_known = list(inspect.signature(original).parameters) == parameters
    except (ImportError, AttributeError, TypeError, ValueError):
        return nullcontext()
    return patch.object(owner, name, replacement_for(original)) if is_known else nullcontext()
