"""The user's model with its inputs and its recipe."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Generic, Literal, TypeVar

from torch import Tensor, nn
from torch.fx import GraphModule

from .backends.target import Lowered, Target
from .case import Case
from .errors import DelegationSetupError
from .graphs.method import without_wrapper
from .graphs.run import Program
from .inputs.data import spread
from .inputs.dynamic import DynamicDims
from .inputs.example import Inputs
from .inputs.state import State
from .numerics.quantization import Originals
from .recipe import Recipe
from .result import ExampleTensor
from .runtime.calls import Finished
from .wording import of_method

Changed = TypeVar("Changed")

_MOST_COMPARED = 8
_MOST_JUDGED = 32
_STEPS_WITHOUT_DATA = 16


@dataclass(frozen=True)
class JudgedData:
    """The samples on which accuracy is judged."""

    name: Literal["evaluation", "calibration", "example"]
    # They can be iterated over any number of times.
    samples: Iterable[Inputs]
    # How many rows of the last sample only fill up its batch.
    filler_rows: int = 0
    # The numbers of the samples that come late in a run with state.
    late: frozenset[int] = frozenset()
    # If the samples are only some of the user's, the number that each has there.
    numbers: Sequence[int] = ()

    def first_row(self, number: int, rows_before: int) -> int:
        """Where a sample begins in the user's data, in which each row of a batch counts."""
        return (
            self.numbers[number] * (self.sample(0).batch_size or 1) if self.numbers else rows_before
        )

    def with_real_rows(self) -> Iterator[tuple[Inputs, int]]:
        last = sum(1 for _ in self.samples) - 1
        for number, sample in enumerate(self.samples):
            filler = self.filler_rows if number == last else 0
            yield sample, max(1, (sample.batch_size or 1) - filler)

    def sample(self, number: int) -> Inputs:
        return next(islice(self.samples, number, None))


@dataclass(frozen=True)
class OwnMethod:
    """How the user's `lower` function quantized one method."""

    # The program that it gave to ExecuTorch, as that was then.
    source: Program
    originals: Originals
    # The quantizer that it calibrated with, and the module that came of that.
    quantizer: Any
    converted: GraphModule | None


@dataclass(frozen=True)
class OwnLowering:
    """What the user's `lower` function did with its copy of the model."""

    methods: Mapping[str, OwnMethod]
    files: Mapping[str, bytes]
    # None if it was skipped, because the cache has seen it.
    lowered: Lowered | None


@dataclass(frozen=True, kw_only=True)
class ModelUnderTest:
    # The name that reports give the model.
    name: str
    module: nn.Module
    example: Inputs
    # Both can be iterated over any number of times.
    calibration: Iterable[Inputs] | None
    evaluation: Iterable[Inputs] | None
    # How many rows of the last evaluation sample only fill up its batch.
    filler_rows: int
    metric: Callable[[nn.Module], Any] | None
    recipe: Recipe
    dynamic_dims: DynamicDims
    # Whether it is exported with gradients on. The user's own code decides.
    gradients: bool
    # The user's `lower` gets the inputs in the form in which they were given.
    inputs_are_a_tuple: bool
    # A finished program that is judged in the place of one that the check would lower.
    program: Finished | None = None
    # It is set once the user's `lower` has been called.
    own_lowering: OwnLowering | None = None
    # The outputs that are fed back. None if the user has not said, and the data shows none.
    state: State | None = None
    state_is_inferred: bool = False
    # With `methods=`, each is a model of its own, with its own example, data and quantizer.
    methods: Mapping[str, ModelUnderTest] = field(default_factory=dict)
    # The name of this one, if it is among them.
    method: str | None = None

    @property
    def by_method(self) -> Mapping[str, ModelUnderTest]:
        """By the name that each has in the `.pte`. Without `methods=`, this is the only one."""
        return self.methods or {self.method or "forward": self}

    @property
    def users_module(self) -> nn.Module:
        return without_wrapper(self.module)

    @property
    def buffer_names(self) -> list[str]:
        return [name for name, _ in self.users_module.named_buffers()]

    def with_each(self, change: Callable[[ModelUnderTest], ModelUnderTest]) -> ModelUnderTest:
        """The same model, with `change` applied to it and to each of its methods."""
        return replace(change(self), methods={n: change(m) for n, m in self.methods.items()})

    def with_methods(self, methods: Mapping[str, ModelUnderTest]) -> ModelUnderTest:
        """The same model with another `by_method`."""
        return replace(self, methods=methods) if self.methods else next(iter(methods.values()))

    def with_inputs(self, change: Callable[[Inputs], Inputs]) -> ModelUnderTest:
        """The same model, with `change` applied to the example and to each sample."""
        calibration, evaluation = (
            None if samples is None else _Changed(samples, change)
            for samples in (self.calibration, self.evaluation)
        )
        example = change(self.example)
        return replace(self, example=example, calibration=calibration, evaluation=evaluation)

    def in_layout(self, layout: str) -> ModelUnderTest:
        """A state keeps its layout, since it comes from the program and not from a sensor."""

        def laid_out(model: ModelUnderTest) -> ModelUnderTest:
            kept = () if model.state_is_inferred else model.state or ()
            return model.with_inputs(lambda inputs: inputs.in_layout(layout, but=kept))

        return self.with_each(laid_out)

    def described_in(self, layout: str) -> tuple[ExampleTensor, ...]:
        methods = self.in_layout(layout).by_method.values()
        return tuple(tensor for each in methods for tensor in each.example.describe())

    def for_case(self, case: Case) -> ModelUnderTest:
        """The model in the case's layout, and without what the case's target cannot do."""
        return self.on(case.target).in_layout(case.layout)

    def on(self, target: Target) -> ModelUnderTest:
        """The model without quantizing or dynamic shapes, if the target has no use for them."""

        def suited(model: ModelUnderTest) -> ModelUnderTest:
            recipe = model.recipe
            if not (target.traits.has_quantizer or recipe.quantizer or recipe.lower):
                recipe = replace(recipe, quantize=False)
            dims = model.dynamic_dims if target.traits.takes_dynamic_shapes else ()
            return replace(model, recipe=recipe, dynamic_dims=dims)

        return self.with_each(suited)

    @property
    def accuracy_arguments(self) -> list[str]:
        """The names of the arguments that were given, and that serve only to measure accuracy."""
        given = {"evaluation": self.evaluation, "metric": self.metric}
        return [name for name, value in given.items() if value is not None]

    def measures_accuracy(self, case: Case) -> bool:
        models = (self, *self.methods.values())
        is_asked_for = bool(case.accuracy_limits) or any(m.accuracy_arguments for m in models)
        return case.options.numerics != "off" or is_asked_for or self.program is not None

    def at_one_size(self) -> ModelUnderTest:
        """The model with static shapes. The samples go too, since they may have other sizes."""
        if not self.dynamic_dims:
            return self
        return replace(self, dynamic_dims=(), calibration=None, evaluation=None, filler_rows=0)

    def calibration_samples(self) -> Iterable[Inputs]:
        return [self.example] if self.calibration is None else self.calibration

    def calibration_arguments(self) -> Iterable[tuple[Any, ...]]:
        """Each sample as the tuple that an export script would calibrate with."""
        return _Changed(self.calibration_samples(), _as_tuple)

    def compared_samples(self) -> dict[str, Inputs]:
        """By name, the samples on which the lowered program may be run. The example is first."""
        samples = {"the example input": self.example}
        for role, data in (("calibration", self.calibration), ("evaluation", self.evaluation)):
            room = _MOST_COMPARED - len(samples)
            for number, sample in spread(data, room) if data is not None and room else ():
                samples[f"{role} sample {number}" if number else f"the first {role} sample"] = (
                    sample
                )
        return {of_method(name, self.method): sample for name, sample in samples.items()}

    def judged_data(self) -> JudgedData:
        if self.evaluation is not None:
            return JudgedData("evaluation", self.evaluation, self.filler_rows)
        if self.calibration is not None:
            samples = dict(spread(self.calibration, _MOST_JUDGED))
            return JudgedData("calibration", list(samples.values()), numbers=list(samples))
        return JudgedData("example", [self.example])

    def judged_in_order(self) -> JudgedData:
        """For a model with state, in which each call depends on those before it."""
        if self.evaluation is not None:
            return self.judged_data()
        if self.calibration is not None:
            return JudgedData("calibration", self.calibration)
        return JudgedData("example", self.example_steps())

    def example_steps(self) -> list[Inputs]:
        """A run of a model with state, for lack of data. A `reset` is called only once."""
        return [self.example] * (_STEPS_WITHOUT_DATA if self.example.tensors else 1)


@dataclass(frozen=True)
class _Changed(Generic[Changed]):
    """Like `map`, but it can be iterated over again."""

    samples: Iterable[Inputs]
    change: Callable[[Inputs], Changed]

    def __iter__(self) -> Iterator[Changed]:
        return map(self.change, self.samples)


def _as_tuple(sample: Inputs) -> tuple[Any, ...]:
    args, kwargs = sample.copy().arguments()
    return (*args, *kwargs.values())


def private_copy(model: nn.Module) -> nn.Module:
    """A copy that running and lowering may change."""
    with suppress(Exception):
        return copy.deepcopy(model)
    # Pruned and weight-normed layers hold computed tensors, and some models hold locks or files.
    stand_ins: dict[int, Any] = {}
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                stand_ins[id(value)] = value.detach().clone()
            elif not _holds_model_state(value) and not _can_copy(value):
                stand_ins[id(value)] = value
    try:
        return copy.deepcopy(model, stand_ins)
    except Exception as error:
        raise DelegationSetupError(
            f"The model is checked as a copy, and copy.deepcopy failed on it: {error}"
        ) from error


def _holds_model_state(value: object) -> bool:
    return isinstance(value, dict) and any(
        isinstance(v, nn.Module | Tensor) for v in value.values()
    )


def _can_copy(value: object) -> bool:
    with suppress(Exception):
        copy.deepcopy(value)
        return True
    return False


def in_eval_mode(model: nn.Module) -> nn.Module:
    model = private_copy(model)
    try:
        # The model's own methods may do more than clear the flags.
        model.eval()
    except Exception:
        # The `eval` of a converted module raises, also where it is only a part of the model.
        for module in model.modules():
            module.training = False
    return model
