"""Find the model that a test body calls, when the test does not name it."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import nn

from ..inputs.example import Inputs
from ..records.errors import DelegationSetupError
from .module_calls import is_loss, module_calls_through, uncompiled


@dataclass(frozen=True)
class _Call:
    module: nn.Module
    inputs: Inputs
    variable: str


class ModelCapture:
    def __init__(self) -> None:
        self._calls: dict[int, _Call] = {}
        # Models reached through a method such as `predict`: the model, method and variable name.
        self._owners: dict[int, tuple[nn.Module, str, str]] = {}
        self._busy_threads: set[int] = set()

    def recording(self) -> AbstractContextManager[None]:
        return module_calls_through(self._around)

    def model_call(self) -> tuple[nn.Module, tuple[Any, ...], dict[str, Any]]:
        for key, (owner, method, variable) in self._owners.items():
            if key not in self._calls:
                raise _asking_for_a_check(
                    f"The test called {type(owner).__name__}.{method}(), so only its layers were "
                    "seen, and checking one would pass a part for the whole.",
                    [_check_line(variable)],
                )
        calls = list(self._calls.values())
        if not calls:
            raise _asking_for_a_check(
                "Nothing was checked: this fully_delegated test called no nn.Module.",
                [_check_line("model")],
            )
        if len(calls) > 1:
            names = [type(call.module).__name__ for call in calls]
            raise _asking_for_a_check(
                f"The test called several modules ({', '.join(names[:8])}), "
                "so it is not clear which one to check.",
                [f"{_check_line(c.variable)}  # {type(c.module).__name__}" for c in calls[:8]],
            )
        return calls[0].module, *calls[0].inputs.arguments()

    def _around(
        self,
        call: Callable[..., Any],
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        __tracebackhide__ = True
        thread = threading.get_ident()
        if thread in self._busy_threads:
            return call(module, *args, **kwargs)
        self._busy_threads.add(thread)
        try:
            seen = self._notice(uncompiled(module), args, kwargs)
            output = call(module, *args, **kwargs)
        finally:
            self._busy_threads.discard(thread)
        # A call that raised was a test of bad input, not an example.
        if seen:
            self._calls[id(seen.module)] = seen
        return output

    def _notice(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> _Call | None:
        if is_loss(module) or id(module) in self._calls:
            return None
        methods = [m for m in _running_methods() if uncompiled(m[0]) is not module]
        if not methods:
            return _Call(module, Inputs.of(args, kwargs).copy(), _variable(module))
        owner, method = methods[-1]
        # A constructor may run a layer to learn a shape.
        if method != "__init__" and not is_loss(owner):
            self._owners.setdefault(id(owner), (owner, method, _variable(owner)))
        return None


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def _running_methods() -> Iterator[tuple[nn.Module, str]]:
    """The methods of modules on the stack, from the innermost out."""
    for frame in _frames():
        code = frame.f_code
        if code.co_argcount:
            first = code.co_varnames[0]
            owner = frame.f_locals.get(first)
            is_method = first == "self" or hasattr(type(owner), code.co_name)
            if isinstance(owner, nn.Module) and is_method:
                yield owner, code.co_name


def _variable(module: nn.Module) -> str:
    """The name that the test has for the module."""
    tests = (frame for frame in _frames() if frame.f_code.co_name.startswith("test"))
    names = (name for frame in tests for name, value in frame.f_locals.items() if value is module)
    # pytest's rewritten asserts keep values in variables such as `@py_assert1`.
    return next(filter(str.isidentifier, names), "model")


def _check_line(variable: str) -> str:
    return f"delegation.check({variable}, (example_input,))"


def _asking_for_a_check(problem: str, lines: list[str]) -> DelegationSetupError:
    advice = "Add the `delegation` fixture to the test and say what to check:"
    return DelegationSetupError("\n    ".join([f"{problem}\n{advice}", *lines]))
