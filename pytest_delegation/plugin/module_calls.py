"""The private parts of torch through which a test's module calls are seen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

# Dynamo notes `_call_impl` when it is first imported, so that must come before the patch.
from torch._dynamo import OptimizedModule
from torch.export import _trace
from torch.fx import _symbolic_trace
from torch.nn.modules.loss import _Loss


def is_loss(module: nn.Module) -> bool:
    return isinstance(module, _Loss)


def uncompiled(module: nn.Module) -> nn.Module:
    """The model inside what `torch.compile` returned, or the module itself."""
    return module._orig_mod if isinstance(module, OptimizedModule) else module


def _is_tracing() -> bool:
    fx_tracing = getattr(_symbolic_trace, "is_fx_symbolic_tracing", _symbolic_trace.is_fx_tracing)
    return bool(torch.jit.is_tracing() or fx_tracing())  # type: ignore[attr-defined,no-untyped-call]


@contextmanager
def module_calls_through(around: Callable[..., Any]) -> Iterator[None]:
    """Send each eager module call through `around(call, module, args, kwargs)`."""
    call: Callable[..., Any] = nn.Module._call_impl
    export = _trace._export

    def recorded_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _is_tracing():
            return call(module, *args, **kwargs)
        return around(call, module, args, kwargs)

    def unrecorded_export(*args: Any, **kwargs: Any) -> Any:
        with patch.object(nn.Module, "_call_impl", call):
            return export(*args, **kwargs)

    with (
        patch.object(nn.Module, "_call_impl", recorded_call),
        patch.object(_trace, "_export", unrecorded_export),
    ):
        yield
