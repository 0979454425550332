"""The calls of one model in a test body, and the one among them that is checked."""

import inspect
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from inspect import unwrap
from types import SimpleNamespace
from typing import Any
from unittest.mock import NonCallableMock  # noqa: TID251 (it patches nothing)

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from ...execute.layouts import dtype_name
from ...model.example import Inputs
from .activity import variable_for

_MOST_LISTED = 3


@dataclass(frozen=True)
class ModuleCall:
    inputs: Inputs
    # The call as a warning shows it: `Net(x=float32[1, 3], ranked=True)`.
    text: str
    gradients: bool


class ModelCalls:
    """The first call is checked. If the test changes the model, the first after the last change."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.variable = variable_for(model)
        self.checked: ModuleCall | None = None
        self._texts: dict[str, None] = {}
        self._changed: dict[str, None] = {}
        # As the last call left them, so that what a call itself sets up is no change.
        self._settings: ModelSettings | None = None
        self._in_eval: list[nn.Module] = []

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None]:
        """Note the start of a call. Returns a function to call once the model has returned."""
        text = _described(self.model, args, kwargs)
        changed = self._settings.changed_names() if self._settings else []
        call = self.checked
        if call is None or changed:
            call = ModuleCall(Inputs.of(args, kwargs).copy(), text, torch.is_grad_enabled())

        def on_output(output: Any) -> None:
            self.checked = call
            self._texts[text] = None
            self._changed |= dict.fromkeys(changed)
            self._settings = ModelSettings(self.model)
            self._in_eval = [module for module in self.model.modules() if not module.training]

        return on_output

    @contextmanager
    def as_called(self) -> Iterator[ModuleCall]:
        """Undo for a while what the test has changed since the last call, weights aside."""
        assert self.checked
        assert self._settings
        with ExitStack() as undo:
            undo.enter_context(self._settings.restored())
            undo.enter_context(torch.set_grad_enabled(self.checked.gradients))
            for module in self._in_eval:
                undo.callback(setattr, module, "training", module.training)
                module.training = False
            yield self.checked

    def unchecked(self) -> list[str]:
        """The other calls, each as the end of "The test also called"."""
        assert self.checked
        others = [text for text in self._texts if text != self.checked.text]
        if len(others) > _MOST_LISTED:
            others[_MOST_LISTED:] = [f"{len(others) - _MOST_LISTED} more"]
        if self._changed:
            names = ", ".join(list(self._changed)[:_MOST_LISTED])
            others.append(f"{type(self.model).__name__} with an earlier value of {names}")
        return others


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


def _described(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    named = {f"argument {position}": value for position, value in enumerate(args)} | kwargs
    with suppress(TypeError, ValueError):
        bound = inspect.signature(model.forward).bind(*args, **kwargs)
        defaults = {name: p.default for name, p in bound.signature.parameters.items()}
        named = {name: v for name, v in bound.arguments.items() if v is not defaults[name]}
    listed = ", ".join(f"{name}={tree_map(_brief, value)!r}" for name, value in named.items())
    return f"{type(model).__name__}({listed})"


def _brief(value: object) -> object:
    if isinstance(value, Tensor):
        return _Text(f"{dtype_name(value.dtype)}{[] if value.is_nested else list(value.shape)}")
    is_plain = isinstance(value, bool | int | float | str | Enum | None)
    return value if is_plain else _Text(type(value).__name__)


# What a model's code reads besides tensors, so that it can be checked as it was when called. That
# is the attributes of its modules and of their classes, the globals that their methods name, and
# what lies in the dicts and plain objects among those, such as a config.

_ABSENT = object()
_DEPTH = 3
# Torch's own: weights, and hooks, which tests add to look inside and remove again.
_BOOKKEEPING = vars(nn.Module()).keys() - {"_modules"} | {"_compiled_call_impl"}
_PLAIN = (bool, int, float, str, bytes, type(None))

# What holds settings is a dict or a class.
_Holder = Any


class ModelSettings:
    """A snapshot of the model's settings, taken on construction. It copies no value."""

    def __init__(self, model: nn.Module) -> None:
        # By id: the holder, the names that matter in it if not all, and its content.
        self._holders: dict[int, tuple[_Holder, set[str] | None, dict[Any, Any]]] = {}
        modules = list(model.modules())
        for module in modules:
            self._add(vars(module), _DEPTH)
        for kind in {base for module in modules for base in type(module).__mro__}:
            if kind.__module__.partition(".")[0] not in ("torch", "builtins"):
                self._add_class(kind)

    def changed_names(self) -> list[str]:
        return [str(name) for _, name, _ in self._changes()]

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as undo:
            for holder, name, value in list(self._changes()):
                undo.callback(_put, holder, name, _content(holder).get(name, _ABSENT))
                _put(holder, name, value)
            yield

    def _add(self, holder: _Holder, depth: int, names: set[str] | None = None) -> None:
        if id(holder) in self._holders and names is None:
            return
        content = _content(holder)
        self._holders[id(holder)] = holder, names, content
        for name, value in content.items() if depth else ():
            if _matters(name, names) and (isinstance(value, dict) or _may_be_a_config(value)):
                self._add(value if isinstance(value, dict) else vars(value), depth - 1)

    def _add_class(self, kind: type) -> None:
        self._add(kind, _DEPTH)
        for member in vars(kind).values():
            function = unwrap(member) if callable(member) else member
            if hasattr(function, "__globals__"):
                _, known, _ = self._holders.get(id(function.__globals__), (None, None, None))
                names = {*function.__code__.co_names, *(known or ())}
                self._add(function.__globals__, _DEPTH, names)

    def _changes(self) -> Iterator[tuple[_Holder, Any, Any]]:
        for holder, names, then in self._holders.values():
            now = _content(holder)
            for name in then | now:
                old, new = then.get(name, _ABSENT), now.get(name, _ABSENT)
                if old is not new and _matters(name, names) and _is_another_setting(old, new):
                    yield holder, name, old


def _matters(name: object, names: set[str] | None) -> bool:
    if names is not None:
        return name in names
    return name not in _BOOKKEEPING and not str(name).startswith("__")


def _may_be_a_config(value: object) -> bool:
    """False for a logger, a file or the like, whose insides change for reasons of their own."""
    package = type(value).__module__.partition(".")[0]
    if package in sys.stdlib_module_names:
        return isinstance(value, Namespace | SimpleNamespace)
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Tensor)


def _is_another_setting(old: object, new: object) -> bool:
    if type(old) is type(new) and isinstance(old, _PLAIN):
        return old != new
    # Tensors are state or weights. A mock spies on the real thing, which is what ships.
    values = tree_leaves([old, new])
    return not any(
        isinstance(v, Tensor) or isinstance(_mock_of(v), NonCallableMock) for v in values
    )


def _mock_of(value: Any) -> Any:
    """`autospec` makes a function that holds its mock."""
    return getattr(value, "__dict__", {}).get("mock", value)


def _content(holder: _Holder) -> dict[Any, Any]:
    return dict(vars(holder) if isinstance(holder, type) else holder)


def _put(holder: _Holder, name: Any, value: object) -> None:
    if isinstance(holder, MutableMapping) and value is _ABSENT:
        holder.pop(name, None)
    elif isinstance(holder, MutableMapping):
        holder[name] = value
    elif value is _ABSENT:
        delattr(holder, name)
    else:
        setattr(holder, name, value)
