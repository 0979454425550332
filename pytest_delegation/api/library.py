"""`pytest_delegation.check`. Importing it loads neither torch nor pytest."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..records.arguments import with_arguments_checked
from ..records.errors import DelegationSetupError, require_bool, require_known
from ..records.recipe import Recipe
from ..records.result import Result
from ..records.settings import DEFAULT_TIMEOUT, Inquiry, Settings, valid_timeout
from .keys import MARKER_KEYS, parse_keys
from .plan import build_plan
from .request import Request

if TYPE_CHECKING:
    from torch import nn
    from torch.export import ExportedProgram


@with_arguments_checked
def check(
    model: nn.Module | ExportedProgram,
    inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    calibration: Any = None,
    evaluation: Any = None,
    metric: Callable[[Any], Any] | None = None,
    quantizer: Callable[[Any], Any] | None = None,
    quantize: bool = True,
    quantized_io: bool = False,
    transform_passes: Sequence[Any] | None = None,
    strict: bool = True,
    lower: Callable[..., Any] | None = None,
    dynamic_shapes: Any = None,
    fixes: bool = True,
    shrink: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    fvp: str | os.PathLike[str] | None = None,
    fvp_runner: str | os.PathLike[str] | None = None,
    **marker_keys: Any,
) -> list[Result]:
    """Quantize, export, lower and run the model, and return a `Result` per target and layout.

    `marker_keys` are those of `fully_delegated`: `target`, which is required, `layouts`, `allow`,
    `numerics`, `tolerance`, the limits on accuracy and the budgets.

    A model that fails raises nothing, so look at each result's `status`: "delegated" is a pass.
    Its `fixes` are those that were tried, and with `shrink` its `shrunk` names the ops at fault.
    Misuse and missing tools raise `DelegationSetupError`.
    """
    from .cases import run_plan

    arguments = [name for name in inspect.signature(check).parameters if name != "marker_keys"]
    for key in marker_keys:
        require_known("argument", key, [*MARKER_KEYS, *arguments])
    keys = parse_keys(marker_keys)
    if "target" not in keys:
        raise DelegationSetupError('check needs a target: write target="ethos-u55-128".')
    if not keys.get("enabled", True):
        raise DelegationSetupError("With enabled=False nothing would be checked. Drop it.")
    if keys.get("max_regression") is not None:
        raise DelegationSetupError(
            "max_regression needs a baseline, which only a pytest run has. Drop it."
        )
    recipe = Recipe(
        quantizer=quantizer,
        quantize=quantize,
        quantized_io=quantized_io,
        transform_passes=transform_passes,
        strict=strict,
        lower=lower,
    )
    settings = Settings(
        timeout=valid_timeout("timeout", timeout),
        fvp=_path("fvp", fvp),
        fvp_runner_override=_path("fvp_runner", fvp_runner),
    )
    inquiry = Inquiry(fixes=require_bool("fixes", fixes), shrink=require_bool("shrink", shrink))
    request = Request(
        model, inputs, kwargs, calibration, recipe, evaluation, metric, dynamic_shapes
    )
    return list(run_plan(request, build_plan(keys), settings, inquiry))


def _path(name: str, value: object) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise DelegationSetupError(f"{name} must be a path, not {value!r}.")
    return Path(value).absolute()
