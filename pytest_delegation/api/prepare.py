"""Validate what the user gave, and bring it into the form that the engine takes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection

from ..engine.case import Case
from ..engine.eager import require_callable
from ..engine.model import ModelUnderTest
from ..engine.resources import Resources
from ..engine.size import require_plausible_size
from ..graphs.exported import as_module, root_class
from ..graphs.sizes import size_ranges
from ..inputs.calibration import spooled
from ..inputs.dynamic import DynamicDims, dims_of_argument, dims_within
from ..inputs.example import Inputs
from ..isolation.blame import our_bugs_named
from ..isolation.global_state import global_state_restored
from ..records.errors import DelegationSetupError
from .own_function import require_usable_lower
from .request import Request


@contextmanager
def prepared(
    request: Request, cases: Sequence[Case], resources: Resources
) -> Iterator[ModelUnderTest]:
    """Refuse misuse before anything slow starts, and read the data once."""
    gradients = torch.is_grad_enabled()
    with ExitStack() as open_files:
        with our_bugs_named(), global_state_restored():
            name = type(request.model).__name__
            dims: DynamicDims = ()
            if isinstance(request.model, ExportedProgram):
                dims = dims_within(size_ranges(request.model))
                name = root_class(request.model) or name
                request = _with_module(request, request.model)
            request.recipe.require_valid()
            require_usable_lower(request)
            _require_metric(request.metric, cases)
            example = Inputs.of(request.inputs, request.kwargs)
            require_callable(request.model, example)
            for case in cases:
                require_plausible_size(request.model, example, case.target)
            example.require_usable()
            if request.dynamic_shapes is not None:
                dims = _dynamic_dims(request, example, cases)
            _require_tools(cases, resources)
            # Samples of other sizes must suit every target.
            free = dims if all(case.target.takes_dynamic_shapes for case in cases) else ()
            given = {"calibration": request.calibration, "evaluation": request.evaluation}
            spools = {
                role: open_files.enter_context(spooled(data, request.model, example, role, free))
                for role, data in given.items()
                if data is not None
            }
        yield ModelUnderTest(
            name=name,
            module=request.model,
            example=example,
            calibration=spools.get("calibration"),
            evaluation=spools.get("evaluation"),
            filler_rows=spools["evaluation"].filler_rows if "evaluation" in spools else 0,
            metric=request.metric,
            recipe=request.recipe,
            dynamic_dims=dims,
            gradients=gradients,
            inputs_are_a_tuple=isinstance(request.inputs, tuple),
        )


def _with_module(request: Request, program: ExportedProgram) -> Request:
    """Each layout needs an export of its own, so the program becomes a module again."""
    if request.inputs is None:
        if program.example_inputs is None:
            raise DelegationSetupError(
                "The exported program holds no example inputs. Pass inputs along with it."
            )
        args, kwargs = program.example_inputs
        request = replace(request, inputs=args, kwargs=request.kwargs or kwargs)
    return replace(request, model=as_module(program))


def _dynamic_dims(request: Request, example: Inputs, cases: Sequence[Case]) -> DynamicDims:
    shapes = request.dynamic_shapes
    # A ShapesCollection knows the tensors as the user gave them.
    if isinstance(shapes, ShapesCollection | AdditionalInputs):
        args = request.inputs if isinstance(request.inputs, tuple) else (request.inputs,)
        try:
            resolve: Any = shapes.dynamic_shapes
            shapes = resolve(request.model, args, request.kwargs)
        except Exception as error:
            raise DelegationSetupError(f"dynamic_shapes does not fit the inputs. {error}") from None
    dims = dims_of_argument(shapes, request.model, example) if shapes else ()
    for case in cases:
        if dims and not case.target.takes_dynamic_shapes:
            raise DelegationSetupError(
                f"{case.target.id} needs static shapes. Drop dynamic_shapes for it, and check "
                "each size that you ship as a test of its own."
            )
    return dims


def _require_metric(metric: object, cases: Sequence[Case]) -> None:
    example = "as in metric=lambda model: accuracy(model, loader)"
    if metric is not None and not callable(metric):
        raise DelegationSetupError(f"metric must be a function, {example}, not {metric!r:.80}.")
    if metric is None and any("max_metric_drop" in case.accuracy_limits for case in cases):
        raise DelegationSetupError(f"max_metric_drop needs a metric in the check, {example}.")


def _require_tools(cases: Sequence[Case], resources: Resources) -> None:
    for target, numerics in dict.fromkeys((case.target, case.numerics) for case in cases):
        target.require_ready(resources.child)
        if numerics == "fvp":
            target.find_simulator(resources.settings)
        elif numerics == "host":
            target.require_host_runner(resources.child)
