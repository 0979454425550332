"""Refuse a `lower` that cannot be called, and the arguments that it would leave unused."""

import inspect
from contextlib import suppress

from ..records.errors import DelegationSetupError
from .request import Request

_EXAMPLE = "as in lower=lambda model, inputs: my_export(model, inputs)"


def require_usable_lower(request: Request) -> None:
    recipe = request.recipe
    if recipe.lower is None:
        return
    if not callable(recipe.lower):
        raise DelegationSetupError(
            f"lower must be a function, {_EXAMPLE}, not {type(recipe.lower).__name__}. "
            "For a program that is lowered already, use assert_fully_delegated."
        )
    named = {"kwargs": request.kwargs} if request.kwargs else {}
    try:
        # Not every callable has a signature.
        with suppress(ValueError):
            inspect.signature(recipe.lower).bind(request.model, request.inputs, **named)
    except TypeError as error:
        call = f"lower(model, inputs{', kwargs=kwargs' * bool(named)})"
        raise DelegationSetupError(
            f"lower is called as {call}, and yours does not fit: {error}. "
            "Bind its other arguments with functools.partial or a lambda."
        ) from None
    unused = {
        "calibration": request.calibration is not None,
        "quantizer": recipe.quantizer is not None,
        "quantize=False": not recipe.quantize,
        "transform_passes": recipe.transform_passes is not None,
        "strict=False": not recipe.strict,
        "dynamic_shapes": request.dynamic_shapes is not None,
    }
    for name in (name for name, is_given in unused.items() if is_given):
        hint = " To judge accuracy on the data, pass it as evaluation." * (name == "calibration")
        raise DelegationSetupError(
            f"lower does the exporting, quantizing and lowering, so {name} would go unused. "
            f"Move it into your function.{hint}"
        )
