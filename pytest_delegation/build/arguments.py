"""Validate what the user gave, and bring it into the form that the stages take."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection

from ..backends.target import Target
from ..core.errors import DelegationSetupError, require_bool, require_known, why_not_callable_with
from ..core.options import PROGRAM_BUDGETS, SIMULATORS
from ..core.wording import in_method
from ..execute.firmware.device import Device
from ..execute.graphs.exported import as_module, root_class, size_ranges
from ..execute.graphs.method import MethodOf, method_of
from ..execute.program import Program
from ..model.data import spooled
from ..model.example import DynamicDims, Inputs, dims_of_argument, dims_within
from ..model.model import Method, Model, Recipe
from ..model.state import checked_state, with_state
from ..upstream.blame import bugs_as_internal_errors
from ..upstream.global_state import global_state_restored
from .case import Case
from .finished import open_or_refuse
from .session import Session

_METHODS_FORM = 'methods={"encode": x, "decode": (token, position), "reset": ()}'
# With `methods=`, each of these arguments is a dict by the methods' names.
_PER_METHOD = ("kwargs", "dynamic_shapes", "calibration", "evaluation", "state", "quantizer")


@contextmanager
def prepared(
    cases: Sequence[Case],
    session: Session,
    model: Any,
    inputs: Any,
    *,
    methods: Any = None,
    metric: Any = None,
    program: Any = None,
    device: Any = None,
    **arguments: Any,
) -> Iterator[Model]:
    """Refuse misuse before anything slow starts, and read the data once.

    The arguments from `model` on are those of `delegation.check`.
    """
    per_method = {name: arguments.pop(name, None) for name in _PER_METHOD}
    recipe = Recipe(**arguments, gradients=torch.is_grad_enabled())
    with ExitStack() as open_files:
        with bugs_as_internal_errors(), global_state_restored():
            _require_valid(recipe)
            _require_metric(metric, cases)
            if device is not None:
                _require_device(device, methods, cases)
            read = partial(_read_method, cases, session, open_files, recipe)
            if methods is None:
                method = read(None, model, inputs, **per_method)
                found, module = {"forward": method}, method.module
            else:
                _require_methods(model, methods, inputs, cases)
                found, module = _read_methods(read, model, methods, per_method), model
            saved_class = root_class(model) if isinstance(model, ExportedProgram) else None
            ready = Model(
                name=saved_class or type(model).__name__,
                module=module,
                methods=found,
                recipe=recipe,
                metric=metric,
                device=None if device is None else Device(device),
                program=None if program is None else _opened(program, recipe, cases),
            )
            ready = with_state(ready)
        yield ready


def _read_methods(
    read: Callable[..., Method],
    model: nn.Module,
    methods: Mapping[str, Any],
    arguments: Mapping[str, Any],
) -> dict[str, Method]:
    split = {key: _for_each_method(key, value, methods) for key, value in arguments.items()}
    found = {}
    for name, inputs in methods.items():
        own = {key: values[name] for key, values in split.items()}
        try:
            found[name] = read(name, method_of(model, name), inputs, **own)
        except DelegationSetupError as error:
            raise DelegationSetupError(in_method(name, str(error))) from error.__cause__
    if not any(method.example.tensors for method in found.values()):
        next(iter(found.values())).example.require_usable()
    return found


def _for_each_method(name: str, value: Any, methods: Mapping[str, Any]) -> dict[str, Any]:
    """The value of the argument `name` for each method, or None for one that it leaves out."""
    if value is None or (name == "quantizer" and not isinstance(value, Mapping)):
        return dict.fromkeys(methods, value)
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise DelegationSetupError(
            f"With methods, {name} is a dict by the methods' names, as in "
            f'{name}={{"{next(iter(methods))}": ...}}.'
        )
    for key in value:
        require_known(f"method in {name}", key, list(methods))
    if name == "state" and not value:
        return dict.fromkeys(methods, value)
    return {method: value.get(method) for method in methods}


def _read_method(
    cases: Sequence[Case],
    session: Session,
    open_files: ExitStack,
    recipe: Recipe,
    label: str | None,
    module: Any,
    inputs: Any,
    *,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    calibration: object,
    evaluation: object,
    state: Any,
    quantizer: Any,
) -> Method:
    dims: DynamicDims = ()
    if isinstance(module, ExportedProgram):
        dims = dims_within(size_ranges(module))
        if inputs is None:
            inputs, saved_kwargs = _example_of(module)
            kwargs = kwargs or saved_kwargs
        # Each layout needs an export of its own, so the program becomes a module again.
        module = as_module(module)
    _require_quantizer(quantizer, recipe)
    if recipe.lower is not None:
        _require_callable_lower(recipe.lower, module, inputs, kwargs)
        _require_nothing_unused(recipe, quantizer, calibration, dynamic_shapes)
    example = Inputs.of(inputs, kwargs)
    require_callable(module, example, label or "forward")
    for case in cases:
        require_plausible_size(module, example, case.target)
    # A method may work on the buffers alone.
    if example.tensors or not label:
        example.require_usable()
    state = None if state is None else checked_state(state, example)
    if dynamic_shapes is not None:
        shapes = _by_parameter(dynamic_shapes, module, inputs, kwargs)
        dims = dims_of_argument(shapes, module, example) if shapes else ()
        _require_dynamic_targets(dims, cases)
    _require_tools(cases, session)
    # Samples of other sizes must suit every target.
    free = dims if all(case.target.traits.takes_dynamic_shapes for case in cases) else ()
    spools = {
        role: open_files.enter_context(spooled(data, module, example, role, free, state or ()))
        for role, data in {"calibration": calibration, "evaluation": evaluation}.items()
        if data is not None
    }
    return Method(
        label=label,
        module=module,
        example=example,
        calibration=spools.get("calibration"),
        evaluation=spools.get("evaluation"),
        filler_rows=spools["evaluation"].filler_rows if "evaluation" in spools else 0,
        quantizer=quantizer,
        dynamic_dims=dims,
        inputs_are_a_tuple=isinstance(inputs, tuple),
        state=state,
    )


def _opened(program: Any, recipe: Recipe, cases: Sequence[Case]) -> Program:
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
    return open_or_refuse(program)


def _require_valid(recipe: Recipe) -> None:
    for name in ("quantize", "quantized_io", "strict"):
        require_bool(name, getattr(recipe, name))
    passes = recipe.transform_passes
    listed = isinstance(passes, list | tuple) and all(map(callable, passes))
    if not (passes is None or listed or isinstance(passes, dict) or hasattr(passes, "passes")):
        raise DelegationSetupError(
            f"transform_passes must be a list of passes, as in [MyPass()], not {passes!r}."
        )


def _require_quantizer(quantizer: object, recipe: Recipe) -> None:
    if quantizer is not None and not callable(quantizer):
        raise DelegationSetupError(
            "quantizer must be a function from the target's compile spec to a quantizer, "
            f"not {type(quantizer).__name__}: write quantizer=lambda spec: ..."
        )
    if quantizer and not recipe.quantize:
        raise DelegationSetupError("quantize=False leaves quantizer unused. Drop one of them.")


def _require_methods(model: object, methods: Any, inputs: object, cases: Sequence[Case]) -> None:
    if not isinstance(methods, Mapping) or not methods:
        raise DelegationSetupError(
            f"methods must be a dict of each method's inputs, as in {_METHODS_FORM}, "
            f"not {methods!r:.80}."
        )
    if not isinstance(model, nn.Module):
        raise DelegationSetupError(
            f"With methods, the model must be a torch.nn.Module, not {type(model).__name__}."
        )
    if inputs is not None:
        raise DelegationSetupError(
            f"inputs cannot go with methods. Give each method its own: {_METHODS_FORM}."
        )
    if any(case.options.numerics in SIMULATORS for case in cases):
        raise DelegationSetupError(
            'Arm\'s runner calls only one method, so methods needs numerics="host".'
        )
    own = [name for name in dir(model) if name == "forward" or not hasattr(nn.Module, name)]
    for name in methods:
        if not isinstance(name, str) or not callable(getattr(model, name, None)):
            known = [each for each in own if callable(getattr(model, each, None))]
            require_known("method", name, known)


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


def _require_device(device: Any, methods: object, cases: Sequence[Case]) -> None:
    if reason := why_not_callable_with(device, "program", "inputs"):
        raise DelegationSetupError(
            "device is a function that runs a .pte on your board, and is called as "
            f"device(program, inputs). Yours does not fit: {reason}."
        )
    if methods is not None:
        raise DelegationSetupError("device runs only forward, so it cannot go with methods.")
    for case in cases:
        if "device" not in case.target.firmware_runners:
            raise DelegationSetupError(
                f"device is for an Ethos-U or a Cortex-M, and not for {case.target.id}. "
                "Pass device=None for that target."
            )


def _require_tools(cases: Sequence[Case], session: Session) -> None:
    for target, case in {case.target: case for case in cases}.items():
        target.require_ready(session.child, runs_on_host=case.options.numerics == "host")
        case.simulator(session)


def _require_callable_lower(lower: object, model: object, inputs: object, kwargs: object) -> None:
    if not callable(lower):
        raise DelegationSetupError(
            "lower must be a function, as in lower=lambda model, inputs: my_export(model, inputs), "
            f"not {type(lower).__name__}. "
            "For a program that is lowered already, use assert_fully_delegated."
        )
    named = {"kwargs": kwargs} if kwargs else {}
    if reason := why_not_callable_with(lower, model, inputs, **named):
        call = "lower(model, inputs, kwargs=kwargs)" if named else "lower(model, inputs)"
        raise DelegationSetupError(
            f"lower is called as {call}, and yours does not fit: {reason}. "
            "Bind its other arguments with functools.partial or a lambda."
        )


def _require_nothing_unused(
    recipe: Recipe, quantizer: object, calibration: object, dynamic_shapes: object
) -> None:
    """The user's `lower` takes the place of these arguments."""
    is_given = {
        "calibration": calibration is not None,
        "quantizer": quantizer is not None,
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
    named = f'{{"{method}": {{...}}}}' if isinstance(model, MethodOf) else "{...}"
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise DelegationSetupError(
            f"The inputs do not fit {type(model).__name__}.{method}: {error}. "
            f"Pass positional arguments as a tuple, and named ones as kwargs={named}."
        ) from None
    except ValueError:
        raise DelegationSetupError(
            f"{type(model).__name__}.forward is no Python function, so it cannot be exported. "
            "For a TorchScript module, pass the module that it was made from."
        ) from None
