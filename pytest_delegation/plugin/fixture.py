"""The `delegation` fixture."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..api.request import Request
from ..records.recipe import Recipe
from ..records.result import Result

if TYPE_CHECKING:
    from torch import nn
    from torch.export import ExportedProgram

    from .marked_test import MarkedTest


class Delegation:
    """Checks models for the current case of a test marked `fully_delegated`."""

    def __init__(self, marked_test: MarkedTest) -> None:
        self._marked_test = marked_test

    @property
    def target(self) -> str:
        """The target, as in the test's id."""
        return self._marked_test.case.target.id

    @property
    def layout(self) -> str:
        return self._marked_test.case.layout

    def check(
        self,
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
    ) -> Result:
        """Quantize, export, lower and run the model. Raises `DelegationError` unless it passes.

        With `lower`, your own `lower(model, inputs)` does the quantizing and lowering.
        """
        __tracebackhide__ = True
        recipe = Recipe(
            quantizer=quantizer,
            quantize=quantize,
            quantized_io=quantized_io,
            transform_passes=transform_passes,
            strict=strict,
            lower=lower,
        )
        return self._marked_test.run(
            Request(model, inputs, kwargs, calibration, recipe, evaluation, metric, dynamic_shapes)
        )
