"""Find the model that a test body calls, when the test does not name it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from ...core.errors import DelegationSetupError
from ...core.warning_codes import CaseWarning, WarningCode
from ...model.example import Inputs
from .activity import Activity
from .model_calls import ModelCalls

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
    def found(self) -> Iterator[tuple[nn.Module, Inputs, list[CaseWarning]]]:
        """The model, its inputs, and warnings of what else ran. Check it inside this block."""
        calls = self._only_model()
        self._require_all_layers_seen(calls)
        self._require_more_than_a_last_step(calls.model)
        warnings = self._warnings(calls)
        with calls.as_called() as call:
            yield calls.model, call.inputs, warnings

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
            problem = "Nothing was checked: this fully_delegated test called no nn.Module."
            if self._activity.compiled_functions:
                problem += " Calls inside a compiled function cannot be seen."
            raise _asking_for_a_check(problem, [_check_line("model")])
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

    def _warnings(self, calls: ModelCalls) -> list[CaseWarning]:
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
        texts = (f"Only {calls.checked.text} was checked. {fact} {_ADVICE}." for fact in facts)
        return list(map(WarningCode.PARTLY_CHECKED.saying, texts))


def _check_line(variable: str) -> str:
    return f"delegation.check({variable}, (example_input,))"


def _asking_for_a_check(problem: str, lines: list[str]) -> DelegationSetupError:
    return DelegationSetupError("\n    ".join([f"{problem}\n{_ADVICE}:", *lines]))


# Find out whether a model's input is another model's output.


def has_weights(model: nn.Module) -> bool:
    """Buffers count too, since a converted model keeps its weights in them."""
    return any(True for _ in (*model.parameters(), *model.buffers()))


@dataclass(frozen=True)
class _Ran:
    """Something that a fixture ran. This keeps no model alive, since it may last the whole run."""

    name: str
    model: Callable[[], nn.Module | None]
    # Unlike `Normalize` or a spectrogram, which only prepare the data.
    is_trainable: bool

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        return cls(type(model).__name__, weakref.ref(model), any(True for _ in model.parameters()))


class FixtureWork:
    def __init__(self, fixture: str) -> None:
        self.fixture = fixture
        self._models: dict[int, _Ran] = {}
        self._makers = weakref.WeakKeyDictionary[torch.UntypedStorage, _Ran]()
        # What ran without its output being seen.
        self._unseen: list[str] = []

    @contextmanager
    def recording(self, *, closely: bool) -> Iterator[None]:
        activity = Activity(self._on_call)
        with activity.recording(closely=closely):
            yield
        methods = [use.title for use in activity.methods.values()]
        self._unseen = [*methods, *activity.compiled_functions]

    def possible_models(self) -> list[str]:
        trainable = [ran.name for ran in self._models.values() if ran.is_trainable]
        return [f"{name} in the fixture {self.fixture}" for name in (*trainable, *self._unseen)]

    def maker_of(self, inputs: Any, model: nn.Module) -> str | None:
        """The other model whose output is among the inputs of this one."""
        for ran in filter(None, map(self._makers.get, _storages(inputs))):
            if ran.model() is not model and (ran.is_trainable or not has_weights(model)):
                return f"{ran.name} in the fixture {self.fixture}"
        return None

    def _on_call(self, model: nn.Module, *arguments: Any) -> Callable[[Any], None]:
        def on_output(output: Any) -> None:
            ran = self._models[id(model)] = _Ran.of(model)
            self._makers.update(dict.fromkeys(_storages(output), ran))

        return on_output


def comes_from_other_weights(inputs: Any, model: nn.Module) -> bool:
    """Autograd remembers that, wherever and however it happened, unless gradients were off."""
    own = set(map(id, model.parameters()))
    waiting: list[Any] = [x.grad_fn for x in tree_leaves(inputs) if isinstance(x, Tensor)]
    seen = set()
    while waiting:
        step = waiting.pop()
        if step is None or step in seen:
            continue
        seen.add(step)
        leaf = getattr(step, "variable", None)
        if isinstance(leaf, nn.Parameter) and id(leaf) not in own:
            return True
        waiting += [earlier for earlier, _ in step.next_functions]
    return False


def _storages(tree: Any) -> Iterator[torch.UntypedStorage]:
    for leaf in tree_leaves(tree):
        # Sparse tensors and those inside `vmap` have none.
        with suppress(NotImplementedError, RuntimeError):
            if isinstance(leaf, Tensor):
                yield leaf.untyped_storage()
