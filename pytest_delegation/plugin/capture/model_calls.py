"""The calls of one model in a test body, and the one among them that is checked."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ...inputs.example import Inputs, dtype_name
from .activity import variable_for
from .model_settings import ModelSettings

_MOST_LISTED = 3


@dataclass(frozen=True)
class Call:
    inputs: Inputs
    # As in `Net(x=float32[1, 3], ranked=True)`.
    text: str
    gradients: bool


class ModelCalls:
    """The first call is checked. If the test changes the model, the first after the last change."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.variable = variable_for(model)
        self.checked: Call | None = None
        self._texts: dict[str, None] = {}
        self._changed: dict[str, None] = {}
        # As the last call left them, so that what a call itself sets up is no change.
        self._settings: ModelSettings | None = None
        self._in_eval: list[nn.Module] = []

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None]:
        """Returns what to call once the model has returned."""
        text = _described(self.model, args, kwargs)
        changed = self._settings.changed_names() if self._settings else []
        call = self.checked
        if call is None or changed:
            call = Call(Inputs.of(args, kwargs).copy(), text, torch.is_grad_enabled())

        def on_output(output: Any) -> None:
            self.checked = call
            self._texts[text] = None
            self._changed |= dict.fromkeys(changed)
            self._settings = ModelSettings(self.model)
            self._in_eval = [module for module in self.model.modules() if not module.training]

        return on_output

    @contextmanager
    def as_called(self) -> Iterator[Call]:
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
