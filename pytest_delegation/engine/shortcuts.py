"""Patches of upstream that only save time. None changes a graph, and each is undone on exit."""

import gc
import hashlib
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

from torch._dynamo.guards import PyExprCSEPass
from torch._export import utils
from torch.fx import graph_module

# Lowering allocates millions of small objects. At Python's default of 700 allocations
# between collections, it spends a fifth of its time looking for cycles among them.
_ALLOCATIONS_PER_COLLECTION = 700_000

# The quantization range that was chosen for each histogram.
KnownRanges = dict[tuple[object, ...], tuple[float, ...]]


def trace_log_detached() -> AbstractContextManager[Any]:
    """torch dumps every graph to this logger once it has a handler, and pytest 9 gives it one."""
    return patch.object(logging.getLogger("torch.__trace"), "handlers", [])


def forward_compiled_on_use() -> AbstractContextManager[Any]:
    """Every pass generates and compiles a `forward`, and hardly any of them is ever called."""
    compile_forward = graph_module._forward_from_src

    class Deferred:
        def __init__(self, *source: Any, **options: Any) -> None:
            self._compiled = cache(lambda: compile_forward(*source, **options))

        def __get__(self, module: object, owner: type | None = None) -> Any:
            return self._compiled().__get__(module, owner)

    return patch.object(graph_module, "_forward_from_src", Deferred)


@contextmanager
def tracing_shortcuts() -> Iterator[None]:
    """Skip work whose result tracing does not use. No graph changes."""
    with (
        # Dynamo optimizes the Python code of its guards, which export then throws away.
        patch.object(PyExprCSEPass, "count", lambda self, expressions: None),
        patch.object(PyExprCSEPass, "replace", lambda self, expression: ([], expression)),
        # This looks up every composite op, again for each namespace, only to register it.
        patch.object(utils, "_materialize_cpp_cia_ops", cache(utils._materialize_cpp_cia_ops)),
    ):
        yield


def range_searches_kept(known: KnownRanges) -> AbstractContextManager[Any]:
    """An observer's search for its range is slow, and most layouts give it the same histogram."""
    from torchao.quantization.pt2e.observer import HistogramObserver

    search = HistogramObserver._non_linear_param_search

    def search_once(observer: Any) -> Any:
        if type(observer) is not HistogramObserver:
            return search(observer)
        # All that the search reads.
        histogram = hashlib.sha256(observer.histogram.numpy().tobytes()).digest()
        low, high = observer.min_val, observer.max_val
        key = histogram, low.item(), high.item(), low.dtype, observer.bins, observer.dst_nbins
        if key not in known:
            known[key] = tuple(end.item() for end in search(observer))
        return tuple(map(low.new_tensor, known[key]))

    return patch.object(HistogramObserver, "_non_linear_param_search", search_once)


@contextmanager
def fewer_collections() -> Iterator[None]:
    before = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*before)
