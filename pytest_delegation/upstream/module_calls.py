"""See the calls that a test makes to modules, through a patch and Python's profile hook."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn

# Dynamo notes `__call__` when it is first imported, so that must come before the patch.
from torch._dynamo import OptimizedModule
from torch.fx import _symbolic_trace
from torch.nn.modules.loss import _Loss

from .blame import call_out
from .export_script import exports_through
from .patch import patched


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

    def recorded_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if torch.compiler.is_compiling() or _is_tracing():
            return call(module, *args, **kwargs)
        return around(call, module, args, kwargs)

    def unrecorded_export(export: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with patched("torch.nn:Module.__call__", lambda _: call), unwatched():
            return call_out(export, *args, **kwargs)

    with (
        patched("torch.nn:Module.__call__", lambda _: recorded_call),
        exports_through(unrecorded_export),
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
    """Whether the frame is a module's method. Among torch's own, only `forward` counts."""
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
