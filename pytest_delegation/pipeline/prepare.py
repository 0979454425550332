"""Validate what the user gave, and bring it into the form that the stages take."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection

from ..backends.target import HasSimulator, Target
from ..case import Case
from ..costs.budgets import PROGRAM_BUDGETS
from ..errors import DelegationSetupError
from ..graphs.exported import as_module, root_class, size_ranges
from ..graphs.method import MethodOf, method_of
from ..inputs.data import spooled
from ..inputs.dynamic import DynamicDims, dims_of_argument, dims_within
from ..inputs.example import Inputs
from ..inputs.state import checked_state
from ..isolation.blame import bugs_as_internal_errors
from ..isolation.global_state import global_state_restored
from ..isolation.output import muted
from ..model import ModelUnderTest
from ..recipe import Recipe
from ..runtime.calls import PTE, Finished
from ..session import Session
from ..wording import in_method
from .by_method import for_each_method, require_methods
from .state import with_state


@contextmanager
def prepared(
    cases: Sequence[Case],
    session: Session,
    model: Any,
    inputs: Any,
    *,
    methods: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    program: Any = None,
    **arguments: Any,
) -> Iterator[ModelUnderTest]:
    """Refuse misuse before anything slow starts, and read the data once.

    The arguments from `model` on are those of `delegation.check`.
    """
    gradients = torch.is_grad_enabled()
    with ExitStack() as open_files:
        with bugs_as_internal_errors(), global_state_restored():
            read = partial(_read, cases, session, open_files, gradients)
            if methods is None:
                ready = read(model, inputs, kwargs, dynamic_shapes, **arguments)
            else:
                unsuited = {"inputs": inputs, "kwargs": kwargs, "dynamic_shapes": dynamic_shapes}
                require_methods(model, methods, cases, **unsuited)
                ready = _read_methods(read, model, methods, arguments)
            if program is not None:
                ready = replace(ready, program=_opened(program, ready.recipe, cases))
                ready = ready.with_each(partial(replace, program=ready.program))
            ready = with_state(ready)
        yield ready


def _read_methods(
    read: Callable[..., ModelUnderTest],
    model: nn.Module,
    methods: Mapping[str, Any],
    arguments: Mapping[str, Any],
) -> ModelUnderTest:
    split = {
        key: for_each_method(key, arguments.get(key), methods)
        for key in ("calibration", "evaluation", "state", "quantizer")
    }
    found = {}
    for name, inputs in methods.items():
        own = {**arguments, **{key: values[name] for key, values in split.items()}}
        try:
            found[name] = read(method_of(model, name), inputs, None, None, method=name, **own)
        except DelegationSetupError as error:
            raise DelegationSetupError(*in_method(name, [str(error)])) from error.__cause__
    first = next(iter(found.values()))
    if not any(each.example.tensors for each in found.values()):
        first.example.require_usable()
    return replace(
        first,
        module=model,
        calibration=None,
        evaluation=None,
        state=None,
        method=None,
        # The user's metric is a function of the whole model.
        methods={name: replace(each, metric=None) for name, each in found.items()},
    )


def _read(
    cases: Sequence[Case],
    session: Session,
    open_files: ExitStack,
    gradients: bool,
    model: Any,
    inputs: Any,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    *,
    method: str | None = None,
    calibration: object = None,
    evaluation: object = None,
    metric: Any = None,
    state: Any = None,
    **recipe_arguments: Any,
) -> ModelUnderTest:
    """A model that has only its `forward`, or one method of a model."""
    name = type(model).__name__
    dims: DynamicDims = ()
    if isinstance(model, ExportedProgram):
        dims, name = dims_within(size_ranges(model)), root_class(model) or name
        if inputs is None:
            inputs, saved_kwargs = _example_of(model)
            kwargs = kwargs or saved_kwargs
        # Each layout needs an export of its own, so the program becomes a module again.
        model = as_module(model)
    recipe = Recipe(**recipe_arguments)
    recipe.require_valid()
    if recipe.lower is not None:
        _require_callable_lower(recipe.lower, model, inputs, kwargs)
        _require_nothing_unused(recipe, calibration, dynamic_shapes)
    _require_metric(metric, cases)
    example = Inputs.of(inputs, kwargs)
    require_callable(model, example, method or "forward")
    for case in cases:
        require_plausible_size(model, example, case.target)
    # A method may work on the buffers alone.
    if example.tensors or not method:
        example.require_usable()
    state = None if state is None else checked_state(state, example)
    if dynamic_shapes is not None:
        shapes = _by_parameter(dynamic_shapes, model, inputs, kwargs)
        dims = dims_of_argument(shapes, model, example) if shapes else ()
        _require_dynamic_targets(dims, cases)
    _require_tools(cases, session)
    # Samples of other sizes must suit every target.
    free = dims if all(case.target.traits.takes_dynamic_shapes for case in cases) else ()
    spools = {
        role: open_files.enter_context(spooled(data, model, example, role, free, state or ()))
        for role, data in {"calibration": calibration, "evaluation": evaluation}.items()
        if data is not None
    }
    return ModelUnderTest(
        name=name,
        module=model,
        example=example,
        calibration=spools.get("calibration"),
        evaluation=spools.get("evaluation"),
        filler_rows=spools["evaluation"].filler_rows if "evaluation" in spools else 0,
        metric=metric,
        recipe=recipe,
        dynamic_dims=dims,
        gradients=gradients,
        inputs_are_a_tuple=isinstance(inputs, tuple),
        state=state,
        method=method,
    )


def _opened(program: Any, recipe: Recipe, cases: Sequence[Case]) -> Finished:
    if recipe.transform_passes is not None:
        raise DelegationSetupError(
            "program is lowered already, so transform_passes would go unused. Drop it."
        )
    for name in (name for case in cases for name in case.options.budgets):
        if name not in PROGRAM_BUDGETS:
            raise DelegationSetupError(
                f"{name} cannot be checked on a finished program, which does not say how long it "
                "takes. Set it where the model is checked without program."
            )
    # These import ExecuTorch, which a run that finds everything in the cache never needs.
    if isinstance(program, str | os.PathLike) and (data := _lone_pte(path := Path(program))):

        def parse() -> Any:
            with muted():
                from .finished import parsed_or_refused

                return parsed_or_refused(data, path)

        return Finished(path.name, data, parse, path=path)
    with muted():
        from .finished import open_or_refuse

        return open_or_refuse(program)


def _lone_pte(path: Path) -> bytes | None:
    """The file's bytes, if they are all that there is to the program."""
    with suppress(OSError):
        # A pipe could not be read a second time.
        data = path.read_bytes() if path.is_file() else b""
        if data[4:6] == PTE and not any(path.parent.glob("*.ptd")):
            return data
    return None


def _example_of(program: ExportedProgram) -> Any:
    if program.example_inputs is None:
        raise DelegationSetupError(
            "The exported program holds no example inputs. Pass inputs along with it."
        )
    return program.example_inputs


def _by_parameter(shapes: Any, model: nn.Module, inputs: Any, kwargs: Any) -> Any:
    """A `ShapesCollection` knows the tensors as the user gave them, and not our copies."""
    if not isinstance(shapes, ShapesCollection | AdditionalInputs):
        return shapes
    resolve: Any = shapes.dynamic_shapes
    try:
        return resolve(model, inputs if isinstance(inputs, tuple) else (inputs,), kwargs)
    except Exception as error:
        raise DelegationSetupError(f"dynamic_shapes does not fit the inputs. {error}") from None


def _require_dynamic_targets(dims: DynamicDims, cases: Sequence[Case]) -> None:
    for case in cases:
        if dims and not case.target.traits.takes_dynamic_shapes:
            raise DelegationSetupError(
                f"{case.target.id} needs static shapes. Drop dynamic_shapes for it, and check "
                "each size that you ship as a test of its own."
            )


def _require_metric(metric: object, cases: Sequence[Case]) -> None:
    example = "as in metric=lambda model: accuracy(model, loader)"
    if metric is not None and not callable(metric):
        raise DelegationSetupError(f"metric must be a function, {example}, not {metric!r:.80}.")
    for name in ("max_metric_drop", "min_metric"):
        if metric is None and any(name in case.accuracy_limits for case in cases):
            raise DelegationSetupError(f"{name} needs a metric in the check, {example}.")


def _require_tools(cases: Sequence[Case], session: Session) -> None:
    for target, options in {case.target: case.options for case in cases}.items():
        target.require_ready(session.child, runs_on_host=options.numerics == "host")
        if options.numerics == "fvp" and isinstance(target, HasSimulator):
            target.find_simulator(session.options)


def _require_callable_lower(lower: object, model: object, inputs: object, kwargs: object) -> None:
    if not callable(lower):
        raise DelegationSetupError(
            "lower must be a function, as in lower=lambda model, inputs: my_export(model, inputs), "
            f"not {type(lower).__name__}. "
            "For a program that is lowered already, use assert_fully_delegated."
        )
    named = {"kwargs": kwargs} if kwargs else {}
    try:
        # Not every callable has a signature.
        with suppress(ValueError):
            inspect.signature(lower).bind(model, inputs, **named)
    except TypeError as error:
        call = "lower(model, inputs, kwargs=kwargs)" if named else "lower(model, inputs)"
        raise DelegationSetupError(
            f"lower is called as {call}, and yours does not fit: {error}. "
            "Bind its other arguments with functools.partial or a lambda."
        ) from None


def _require_nothing_unused(recipe: Recipe, calibration: object, dynamic_shapes: object) -> None:
    """The user's `lower` takes the place of these arguments."""
    is_given = {
        "calibration": calibration is not None,
        "quantizer": recipe.quantizer is not None,
        "quantize=False": not recipe.quantize,
        "transform_passes": recipe.transform_passes is not None,
        "strict=False": not recipe.strict,
        "dynamic_shapes": dynamic_shapes is not None,
    }
    if name := next(filter(is_given.get, is_given), None):
        advice = "Move it into your function."
        if name == "calibration":
            advice += " To judge accuracy on the data, pass it as evaluation."
        raise DelegationSetupError(
            f"lower does the exporting, quantizing and lowering, so {name} would go unused. "
            + advice
        )


def require_plausible_size(model: nn.Module, example: Inputs, target: Target) -> None:
    """Refuse what no device could hold, before it uses up the host's memory."""
    elements = sum(tensor.numel() for tensor in example.tensors)
    if elements > target.traits.most_input_elements:
        largest = max(example.tensors, key=Tensor.numel)
        raise DelegationSetupError(
            f"The example input has {elements:,} elements, far more than {target.name} can hold "
            f"(limit: {target.traits.most_input_elements:,}). Its largest tensor has shape "
            f"{tuple(largest.shape)}. Pass one batch of the size that you ship, not a data set."
        )
    named = (*model.named_parameters(), *model.named_buffers())
    weights = {name: value.numel() for name, value in named if not nn.parameter.is_lazy(value)}
    if sum(weights.values()) > target.traits.most_weights:
        name = max(weights, key=weights.__getitem__)
        raise DelegationSetupError(
            f"The model has {sum(weights.values()):,} weights, far more than {target.name} can "
            f"hold (limit: {target.traits.most_weights:,}). The largest tensor is {name}, with "
            f"{weights[name]:,}. Shrink it, or check only the part that you ship."
        )


def require_callable(model: object, inputs: Inputs, method: str = "forward") -> None:
    if not isinstance(model, nn.Module):
        raise DelegationSetupError(
            "The model must be a torch.nn.Module instance or an ExportedProgram, "
            f"not {type(model).__name__}."
        )
    args, kwargs = inputs.arguments()
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise DelegationSetupError(
            f"The inputs do not fit {type(model).__name__}.{method}: {error}. "
            "Pass positional arguments as a tuple"
            + ("." if isinstance(model, MethodOf) else ", and named ones as kwargs={...}.")
        ) from None
    except ValueError:
        raise DelegationSetupError(
            f"{type(model).__name__}.forward is no Python function, so it cannot be exported. "
            "For a TorchScript module, pass the module that it was made from."
        ) from None
