"""The user's model with its inputs and its recipe."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import islice
from typing import Any, Generic, Literal, TypeVar

from torch import Tensor, nn

from ..core.errors import DelegationSetupError
from ..core.result import ExampleTensor
from ..core.wording import of_method
from ..execute.firmware.device import Device
from ..execute.program import Program
from .data import spread
from .example import DynamicDims, Inputs

# By the position of an input, that of the output which it takes. Nested tensors count one by one.
State = Mapping[int, int]

Changed = TypeVar("Changed")

_MOST_COMPARED = 8
_MOST_JUDGED = 32
_STEPS_WITHOUT_DATA = 16


@dataclass(frozen=True)
class JudgedData:
    """The samples on which accuracy is judged."""

    name: Literal["evaluation", "calibration", "example"]
    # The samples can be iterated over any number of times.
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


@dataclass(frozen=True, kw_only=True)
class Method:
    """One method of the model, with its own example, data and quantizer."""

    # What reports call the method. None for the `forward` of a check without `methods=`.
    label: str | None = None
    # A module whose `forward` is this method.
    module: nn.Module
    example: Inputs
    # The data can be iterated over any number of times.
    calibration: Iterable[Inputs] | None = None
    evaluation: Iterable[Inputs] | None = None
    # How many rows of the last evaluation sample only fill up its batch.
    filler_rows: int = 0
    # The user's function from a compile spec to a quantizer.
    quantizer: Callable[..., Any] | None = None
    dynamic_dims: DynamicDims = ()
    # The user's `lower` gets the inputs in the form in which they were given.
    inputs_are_a_tuple: bool = True
    # The outputs that are fed back. None if the user has not said, and the data shows none.
    state: State | None = None
    state_is_inferred: bool = False

    @property
    def name(self) -> str:
        """The method's name in the `.pte`."""
        return self.label or "forward"

    @property
    def has_data(self) -> bool:
        return self.calibration is not None or self.evaluation is not None

    @property
    def quantizer_takes_samples(self) -> bool:
        """Whether the `quantizer` function asks for the calibration data, besides the spec."""
        # Not every callable has a signature.
        with suppress(TypeError, ValueError):
            _, *others = inspect.signature(self.quantizer).parameters.values()  # type: ignore[arg-type]
            return any(each.name == "samples" and each.default is each.empty for each in others)
        return False

    def with_inputs(self, change: Callable[[Inputs], Inputs]) -> Method:
        """The same method, with `change` applied to the example and to each sample."""
        calibration, evaluation = (
            None if samples is None else _Changed(samples, change)
            for samples in (self.calibration, self.evaluation)
        )
        example = change(self.example)
        return replace(self, example=example, calibration=calibration, evaluation=evaluation)

    def in_layout(self, layout: str) -> Method:
        """A state keeps its layout, since it comes from the program and not from a sensor."""
        kept = () if self.state_is_inferred else self.state or ()
        return self.with_inputs(lambda inputs: inputs.in_layout(layout, but=kept))

    def at_one_size(self) -> Method:
        """The method with static shapes. The samples go too, since they may have other sizes."""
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
        return {of_method(name, self.label): sample for name, sample in samples.items()}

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


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of the user's production export that hold for all methods."""

    quantize: bool = True
    quantized_io: bool = False
    transform_passes: Any = None
    strict: bool = True
    # The user's own function, in place of all the above but `quantized_io`.
    lower: Callable[..., Any] | None = None
    # Whether the model is exported with gradients on. The mode of the user's test decides.
    gradients: bool = True


@dataclass(frozen=True, kw_only=True)
class Model:
    # The name that reports give the model.
    name: str
    module: nn.Module
    # By their names in the `.pte`. Most models have only `forward`.
    methods: Mapping[str, Method]
    recipe: Recipe = field(default_factory=Recipe)
    metric: Callable[[nn.Module], Any] | None = None
    # The user's own board.
    device: Device | None = None
    # A finished program that is judged in the place of one that the check would lower.
    program: Program | None = None

    @property
    def has_named_methods(self) -> bool:
        """Whether the check was given `methods=`."""
        return any(method.label for method in self.methods.values())

    @property
    def has_dynamic_shapes(self) -> bool:
        return any(method.dynamic_dims for method in self.methods.values())

    @property
    def buffer_names(self) -> list[str]:
        return [name for name, _ in self.module.named_buffers()]

    def with_method(self, method: Method) -> Model:
        """The same model, with `method` in the place of the one that has its name."""
        module = self.module if method.label else method.module
        return replace(self, module=module, methods={**self.methods, method.name: method})

    def with_each_method(self, change: Callable[[Method], Method]) -> Model:
        return reduce(Model.with_method, map(change, self.methods.values()), self)

    def with_only(self, method: Method) -> Model:
        """A model of one method. A metric needs all of them."""
        if len(self.methods) == 1:
            return self.with_method(method)
        return replace(self, methods={method.name: method}, metric=None)

    def with_recipe(self, **settings: Any) -> Model:
        return replace(self, recipe=replace(self.recipe, **settings))

    def in_layout(self, layout: str) -> Model:
        return self.with_each_method(lambda method: method.in_layout(layout))

    def in_eval_mode(self) -> Model:
        """The same model, on copies of its modules."""
        model = replace(self, module=in_eval_mode(self.module)) if self.has_named_methods else self
        return model.with_each_method(lambda each: replace(each, module=in_eval_mode(each.module)))

    def described_in(self, layout: str) -> tuple[ExampleTensor, ...]:
        methods = self.in_layout(layout).methods.values()
        return tuple(tensor for method in methods for tensor in method.example.describe())

    @property
    def accuracy_arguments(self) -> list[str]:
        """The names of the arguments that were given, and that serve only to measure accuracy."""
        has_evaluation = any(method.evaluation is not None for method in self.methods.values())
        return ["evaluation"] * has_evaluation + ["metric"] * (self.metric is not None)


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
    substitutes: dict[int, Any] = {}
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                substitutes[id(value)] = value.detach().clone()
            elif not _holds_model_state(value) and not _can_copy(value):
                substitutes[id(value)] = value
    try:
        return copy.deepcopy(model, substitutes)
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
