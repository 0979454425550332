"""Every private or version-dependent name of torch, ExecuTorch and pytest that the plugin uses.

Imports are local, because pytest loads this module and a cached run never needs ExecuTorch.
Each patch is a context manager and is undone on exit.
"""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib.resources import files
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

if TYPE_CHECKING:
    import pytest
    from torch import nn
    from torch.export import ExportedProgram
    from torch.fx import GraphModule, Node

REJECTION = "pytest_delegation_rejection"

UNINTERRUPTIBLE_FUNCTIONS = {
    # Every import. torch and ExecuTorch cannot be imported again after half an import.
    "_find_and_load",
    # It swaps operator kernels for the whole process, outside its own `try`.
    "_override_composite_implicit_decomp",
}

# The quantization range that was chosen for each histogram.
KnownRanges = dict[tuple[object, ...], tuple[float, ...]]


def unknown_ini_keys(config: pytest.Config) -> list[str]:
    return sorted(config._get_unknown_ini_keys())


def flatten(tree: object) -> tuple[list[Any], Any]:
    """Leaves and structure, in the order that `torch.export` gives its inputs."""
    from torch.utils._pytree import tree_flatten

    return tree_flatten(tree)


def is_loss(module: nn.Module) -> bool:
    from torch.nn.modules.loss import _Loss

    return isinstance(module, _Loss)


def uncompiled(module: nn.Module) -> nn.Module:
    """The model inside what `torch.compile` returned, or the module itself."""
    from torch._dynamo import OptimizedModule

    return module._orig_mod if isinstance(module, OptimizedModule) else module


def _is_tracing() -> bool:
    import torch
    from torch.fx import _symbolic_trace

    fx_tracing = getattr(_symbolic_trace, "is_fx_symbolic_tracing", _symbolic_trace.is_fx_tracing)
    return bool(torch.jit.is_tracing() or fx_tracing())  # type: ignore[attr-defined,no-untyped-call]


@contextmanager
def module_calls_through(around: Callable[..., Any]) -> Iterator[None]:
    """Send each eager module call through `around(call, module, args, kwargs)`."""
    import torch

    # Dynamo notes the unpatched method when it is first imported.
    import torch._dynamo
    from torch.export import _trace

    call: Callable[..., Any] = torch.nn.Module._call_impl
    export = _trace._export

    def watched_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _is_tracing():
            return call(module, *args, **kwargs)
        return around(call, module, args, kwargs)

    def unwatched_export(*args: Any, **kwargs: Any) -> Any:
        with patch.object(torch.nn.Module, "_call_impl", call):
            return export(*args, **kwargs)

    with (
        patch.object(torch.nn.Module, "_call_impl", watched_call),
        patch.object(_trace, "_export", unwatched_export),
    ):
        yield


def trace_log_detached() -> AbstractContextManager[Any]:
    """torch dumps every graph to this logger once it has a handler, and pytest 9 gives it one."""
    return patch.object(logging.getLogger("torch.__trace"), "handlers", [])


def without_guards(program: ExportedProgram) -> GraphModule:
    # The guards are a `call_module` node, which the Arm passes cannot handle.
    return program.module(check_guards=False)


def schema_of(node: Node) -> Any:
    """The operator schema of a call, or None for anything else."""
    return getattr(node.target, "_schema", None)


def op_name(node: Node) -> str:
    """`aten.mean.dim`, in the ATen and the Edge dialect alike."""
    if schema := schema_of(node):
        return f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}"
    namespace = getattr(node.target, "namespace", None) or node.target.__module__
    return f"{namespace.lstrip('_')}.{getattr(node.target, '__name__', node.target)}"


def to_edge(program: ExportedProgram, partitioner: Any, passes: Any) -> Any:
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    with forward_compiled_on_use():
        return to_edge_transform_and_lower(
            program,
            transform_passes=passes,
            partitioner=[partitioner],
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )


def forward_compiled_on_use() -> AbstractContextManager[Any]:
    """Every pass generates and compiles a `forward`, and hardly any of them is ever called."""
    from torch.fx import graph_module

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
    from torch._dynamo.guards import PyExprCSEPass
    from torch._export import utils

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
def rejections_noted() -> Iterator[None]:
    """Keep a partitioner's first reason against a node in `node.meta[REJECTION]`."""
    from executorch.exir.backend.utils import WhyNoPartition, WhyNoPartitionReporter

    def noting(report: Callable[..., None]) -> Callable[..., None]:
        def note(reporter: object, node: Node, reason: str) -> None:
            node.meta.setdefault(REJECTION, str(reason))
            report(reporter, node, reason)

        return note

    reporter = WhyNoPartitionReporter
    with (
        patch.object(reporter, "report_reject", noting(reporter.report_reject)),
        patch.object(WhyNoPartition, "__call__", noting(WhyNoPartition.__call__)),
    ):
        yield


def default_vela_section(target: str, kind: str) -> str:
    """The `System_Config` or `Memory_Mode` that this ExecuTorch asks Vela for by default."""
    from executorch.backends.arm.ethosu import EthosUCompileSpec

    flags = dict(flag.partition("=")[::2] for flag in EthosUCompileSpec(target).compiler_flags)
    return str(flags[f"--{kind.lower().replace('_', '-')}"])


def vela_replaced(main: Callable[[list[str]], None]) -> AbstractContextManager[Any]:
    """Have the backend call `main` in place of Vela's own, for probes too."""
    from executorch.backends.arm import arm_vela

    return patch.object(arm_vela, "vela", SimpleNamespace(main=main))


def delegates_reported(report: Callable[[bytes, bytes], None]) -> AbstractContextManager[Any]:
    """Call `report(tosa, payload)` right after Vela has compiled a delegate."""
    from executorch.backends.arm.ethosu import EthosUBackend

    compile_tosa = EthosUBackend._compile_tosa_flatbuffer

    def compile_and_report(tosa: bytes, compile_spec: Any) -> Any:
        compiled = compile_tosa(tosa, compile_spec)
        # Plain bytes up to ExecuTorch 1.4.
        report(bytes(tosa), getattr(compiled, "processed_bytes", compiled))
        return compiled

    return patch.object(EthosUBackend, "_compile_tosa_flatbuffer", staticmethod(compile_and_report))


@contextmanager
def flatc_found() -> Iterator[None]:
    """ExecuTorch 1.1 looks for its own `flatc` on PATH, so only in an activated venv."""
    bundled = files("executorch.data.bin") / "flatc"
    with patch.dict(os.environ):
        if bundled.is_file():
            os.environ.setdefault("FLATC_EXECUTABLE", str(bundled))
        yield


def deserialize_pte(data: bytes) -> Any:
    from executorch.exir._serialize._program import deserialize_pte_binary

    return deserialize_pte_binary(data).program


def dim_order(strides: Sequence[int]) -> tuple[int, ...]:
    """The order in which ExecuTorch lays out a tensor that was traced with these strides."""
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))
