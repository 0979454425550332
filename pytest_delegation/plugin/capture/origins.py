"""Find out whether a model's input is another model's output."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .activity import Activity


def has_weights(model: nn.Module) -> bool:
    """A converted model keeps them in buffers."""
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
