"""Note what a test body or a fixture does with modules. `model_capture` draws the conclusions."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...upstream.blame import call_out
from ...upstream.module_calls import (
    is_loss,
    module_calls_through,
    uncompiled,
    unwatched,
    watched_by,
)

# Around each outermost call of a model. It gets the model and the arguments, and returns a
# function that takes the output. A call that raises was a test of bad input, and gives none.
OnCall = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Callable[[Any], None]]


@dataclass
class MethodUse:
    """A method such as `predict` that was called on data, not through the model's `__call__`."""

    owner: nn.Module
    name: str
    variable: str
    # The ids of the modules that it called.
    layers: set[int] = field(default_factory=set)
    calls_its_owner: bool = False

    @property
    def title(self) -> str:
        return f"{type(self.owner).__name__}.{self.name}()"


class Activity:
    def __init__(self, on_call: OnCall) -> None:
        self.methods: dict[tuple[int, str], MethodUse] = {}
        self.compiled_functions: list[str] = []
        # The ids of the modules that ran inside the call of a model.
        self.inner_layers: set[int] = set()
        self._on_call = on_call
        self._busy_threads: set[int] = set()

    @contextmanager
    def recording(self, *, closely: bool = True) -> Iterator[None]:
        """`closely` also finds compiled functions and methods that run no layer, but is slower."""
        with module_calls_through(self._around), watched_by(self) if closely else nullcontext():
            yield

    def method_returned(self, frame: FrameType) -> None:
        names, rest, _, values = inspect.getargvalues(frame)
        given = tree_leaves([values.get(name) for name in (*names, rest) if name])
        if frame.f_code.co_name == "forward" or any(isinstance(leaf, Tensor) for leaf in given):
            self._note_method(list(_running_methods()))

    def compiled_function_entered(self, name: str) -> None:
        self.compiled_functions.append(f"the compiled function {name}")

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
            self.inner_layers.add(id(module))
            return call_out(call, module, *args, **kwargs)
        with unwatched():
            self._busy_threads.add(thread)
            try:
                model = uncompiled(module)
                on_output = self._on_call(model, args, kwargs) if self._is_a_model(model) else None
                output = call_out(call, module, *args, **kwargs)
                if on_output:
                    on_output(output)
            finally:
                self._busy_threads.discard(thread)
        return output

    def _is_a_model(self, module: nn.Module) -> bool:
        """False for a loss, and for a layer that another module's method runs."""
        if is_loss(module):
            return False
        running = list(_running_methods())
        if foreign := [method for method in running if method[0] is not module]:
            if use := self._note_method(foreign):
                use.layers.add(id(module))
            return False
        if running and (use := self._note_method(running)):
            use.calls_its_owner = True
        return True

    def _note_method(self, running: list[tuple[nn.Module, str]]) -> MethodUse | None:
        """The outermost is the one that the test called."""
        owner, name = running[-1]
        # A constructor may run a layer to learn a shape.
        if name == "__init__" or is_loss(owner):
            return None
        if (id(owner), name) not in self.methods:
            self.methods[id(owner), name] = MethodUse(owner, name, variable_for(owner))
        return self.methods[id(owner), name]


def variable_for(module: nn.Module) -> str:
    """The name that the running test has for the module."""
    tests = (frame for frame in _frames() if frame.f_code.co_name.startswith("test"))
    names = (name for frame in tests for name, value in frame.f_locals.items() if value is module)
    # pytest's rewritten asserts keep values in variables such as `@py_assert1`.
    return next(filter(str.isidentifier, names), "model")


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
                yield uncompiled(owner), code.co_name
