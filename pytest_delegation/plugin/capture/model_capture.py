"""Find the model that a test body calls, when the test does not name it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn
from torch.fx import GraphModule

from ...api.request import Request
from ...records.errors import DelegationSetupError
from .activity import Activity
from .model_calls import ModelCalls
from .origins import FixtureWork, comes_from_other_weights, has_weights

_ADVICE = "Add the `delegation` fixture to the test and say what to check"


class ModelCapture:
    def __init__(self, fixtures: Sequence[FixtureWork] = ()) -> None:
        self._fixtures = fixtures
        self._activity = Activity(self._on_call)
        self._calls: dict[int, ModelCalls] = {}
        # By a model's id, the other model that made the input of its first call.
        self._makers: dict[int, str | None] = {}

    def recording(self) -> AbstractContextManager[None]:
        return self._activity.recording()

    def saw_one_model(self) -> bool:
        """An export script calls graphs of its own making, which are not the model."""
        called = [calls.model for calls in self._called().values()]
        return len(called) == 1 and not isinstance(called[0], GraphModule)

    @contextmanager
    def request(self) -> Iterator[tuple[Request, list[str]]]:
        """What to check, and warnings of what else the test ran. Check it inside this block."""
        calls = self._only_model()
        self._require_all_layers_seen(calls)
        self._require_more_than_a_last_step(calls.model)
        warnings = self._warnings(calls)
        with calls.as_called() as call:
            yield Request(calls.model, *call.inputs.arguments()), warnings

    def _on_call(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Any], None]:
        if id(model) not in self._calls:
            self._calls[id(model)] = ModelCalls(model)
            self._makers[id(model)] = self._maker_of((args, kwargs), model)
        return self._calls[id(model)].begin(args, kwargs)

    def _maker_of(self, inputs: object, model: nn.Module) -> str | None:
        for work in self._fixtures:
            if maker := work.maker_of(inputs, model):
                return maker
        return "another model" if comes_from_other_weights(inputs, model) else None

    def _called(self) -> dict[int, ModelCalls]:
        return {key: calls for key, calls in self._calls.items() if calls.checked}

    def _only_model(self) -> ModelCalls:
        called = self._called()
        for use in self._activity.methods.values():
            if id(use.owner) not in called and (use.layers or use.name == "forward"):
                seen = "only its layers were seen" if use.layers else "its call was not seen"
                raise _asking_for_a_check(
                    f"The test called {use.title}, so {seen}. Checking another module would "
                    "pass a part for the whole.",
                    [_check_line(use.variable)],
                )
        if not called:
            hidden = " Calls inside a compiled function cannot be seen."
            raise _asking_for_a_check(
                "Nothing was checked: this fully_delegated test called no nn.Module."
                + hidden * bool(self._activity.compiled_functions),
                [_check_line("model")],
            )
        first, *others = called.values()
        if others:
            names = [(c.variable, type(c.model).__name__) for c in called.values()][:8]
            raise _asking_for_a_check(
                f"The test called several modules ({', '.join(kind for _, kind in names)}), "
                "so it is not clear which one to check.",
                [f"{_check_line(variable)}  # {kind}" for variable, kind in names],
            )
        return first

    def _require_all_layers_seen(self, calls: ModelCalls) -> None:
        for use in self._activity.methods.values():
            for name, layer in calls.model.named_modules():
                if id(layer) in use.layers and id(layer) not in self._activity.inner_layers:
                    raise _asking_for_a_check(
                        f"The test called {use.title}, which runs the layer {name}. The call of "
                        "the model does not, so checking it would pass a part for the whole.",
                        [f"{_check_line(calls.variable)}  # forward only"],
                    )

    def _require_more_than_a_last_step(self, model: nn.Module) -> None:
        """A module without weights is the model only if nothing else has run."""
        if has_weights(model):
            return
        others = [
            *filter(None, [self._makers[id(model)]]),
            *self._activity.compiled_functions,
            *(use.title for use in self._activity.methods.values() if use.owner is not model),
            *(name for work in self._fixtures for name in work.possible_models()),
        ]
        if others:
            raise _asking_for_a_check(
                f"The test called only {type(model).__name__}, which has no weights, and "
                f"{others[0]} ran too. Checking the first could pass a part for the whole.",
                [_check_line("model")],
            )

    def _warnings(self, calls: ModelCalls) -> list[str]:
        assert calls.checked
        uses = self._activity.methods.values()
        unchecked = [
            *calls.unchecked(),
            *(u.title for u in uses if u.owner is calls.model and not u.calls_its_owner),
            *self._activity.compiled_functions,
        ]
        facts = [f"The test also called {'; '.join(unchecked)}."] if unchecked else []
        if maker := self._makers[id(calls.model)]:
            facts.append(f"Its input comes from {maker}.")
        return [f"Only {calls.checked.text} was checked. {fact} {_ADVICE}." for fact in facts]


def _check_line(variable: str) -> str:
    return f"delegation.check({variable}, (example_input,))"


def _asking_for_a_check(problem: str, lines: list[str]) -> DelegationSetupError:
    return DelegationSetupError("\n    ".join([f"{problem}\n{_ADVICE}:", *lines]))
