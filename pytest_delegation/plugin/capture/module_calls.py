"""The private parts of torch, and the profile hook, through which a test's calls are seen."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Protocol
from unittest.mock import patch

import torch
from torch import nn

# Dynamo notes `__call__` when it is first imported, so that must come before the patch.
from torch._dynamo import OptimizedModule
from torch.export import _trace
from torch.fx import _symbolic_trace
from torch.nn.modules.loss import _Loss

from ...isolation.blame import call_out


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
    call: Callable[..., Any] = nn.Module.__call__
    export = _trace._export

    def recorded_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if torch.compiler.is_compiling() or _is_tracing():
            return call(module, *args, **kwargs)
        return around(call, module, args, kwargs)

    def unrecorded_export(*args: Any, **kwargs: Any) -> Any:
        with patch.object(nn.Module, "__call__", call), unwatched():
            return call_out(export, *args, **kwargs)

    with (
        patch.object(nn.Module, "__call__", recorded_call),
        patch.object(_trace, "_export", unrecorded_export),
    ):
        yield


class Watcher(Protocol):
    def method_returned(self, frame: FrameType) -> None: ...

    def compiled_function_entered(self, name: str) -> None: ...


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    """Report what bypasses `__call__` in this thread. A profiler that is at work is left alone."""

    def on_event(frame: FrameType, event: str, returned: object) -> None:
        code = frame.f_code
        if event == "call" and code.co_name == "compile_wrapper" and "_dynamo" in code.co_filename:
            # Dynamo would try to compile this hook too.
            sys.setprofile(None)
            function = frame.f_locals.get("fn")
            watcher.compiled_function_entered(getattr(function, "__name__", "a function"))
        elif event == "return" and returned is not None and _is_users_method(frame):
            watcher.method_returned(frame)

    if sys.getprofile() is None:
        sys.setprofile(on_event)
    try:
        yield
    finally:
        if sys.getprofile() is on_event:
            sys.setprofile(None)


def _is_users_method(frame: FrameType) -> bool:
    """Of a module. Among torch's own methods, only `forward` counts."""
    code = frame.f_code
    if not code.co_argcount or code.co_varnames[0] != "self" or code.co_name.startswith("__"):
        return False
    if code.co_name != "forward" and frame.f_globals.get("__name__", "").startswith("torch."):
        return False
    return issubclass(type(frame.f_locals.get("self")), nn.Module) and not _is_tracing()


@contextmanager
def unwatched() -> Iterator[None]:
    """The hook slows all Python code, and has nothing to learn inside a module's call."""
    hook = sys.getprofile()
    if getattr(hook, "__module__", None) != __name__:
        yield
        return
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(hook)
