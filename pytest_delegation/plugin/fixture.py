"""The `delegation` fixture."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from ..core.errors import DelegationSetupError, nearest_of, require_fitting_call
from ..core.options import MARKER, options_in
from ..core.result import Result
from .options import MARKER_NAME

if TYPE_CHECKING:
    from torch import nn
    from torch.export import ExportedProgram

    from .marked_test import MarkedTest

P = ParamSpec("P")


def _misuse_reported(
    check: Callable[Concatenate[Delegation, P], Result],
) -> Callable[Concatenate[Delegation, P], Result]:
    """A call that does not fit then fails its test, even if that catches or expects an error."""

    arguments = list(inspect.signature(check).parameters)

    @wraps(check)
    def checked(self: Delegation, /, *args: P.args, **kwargs: P.kwargs) -> Result:
        __tracebackhide__ = True
        try:
            for keyword in kwargs:
                _require_no_marker_key(keyword, arguments)
            require_fitting_call("delegation.check", check, (self, *args), kwargs)
        except DelegationSetupError as error:
            model = args[0] if args else kwargs.get("model")
            self._marked_test.note_setup_error(error, model)
            raise
        return check(self, *args, **kwargs)

    return checked


def _require_no_marker_key(keyword: str, arguments: Sequence[str]) -> None:
    meant = (
        keyword if keyword in arguments else nearest_of(keyword, [*arguments, *options_in(MARKER)])
    )
    if meant in options_in(MARKER):
        raise DelegationSetupError(
            f"delegation.check takes no argument {keyword!r}. {meant} is a key of the marker: "
            f"write @pytest.mark.{MARKER_NAME}({meant}=...)."
        )


class Delegation:
    """Checks models for the current case of a test marked `fully_delegated`."""

    def __init__(self, marked_test: MarkedTest) -> None:
        self._marked_test = marked_test

    @property
    def target(self) -> str:
        """The target, as in the test's id."""
        return self._marked_test.require_case().target.id

    @property
    def layout(self) -> str:
        return self._marked_test.require_case().layout

    @_misuse_reported
    def check(
        self,
        model: nn.Module | ExportedProgram,
        inputs: Any = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
        calibration: Any = None,
        evaluation: Any = None,
        metric: Callable[[Any], Any] | None = None,
        quantizer: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
        quantize: bool = True,
        quantized_io: bool = False,
        transform_passes: Sequence[Any] | None = None,
        strict: bool = True,
        lower: Callable[..., Any] | None = None,
        dynamic_shapes: Any = None,
        program: Any = None,
        state: Mapping[Any, Any] | None = None,
        methods: Mapping[str, Any] | None = None,
        device: Callable[[Path, list[bytes]], Sequence[bytes]] | None = None,
    ) -> Result:
        """Quantize, export, lower and run the model. Raises `DelegationError` unless it passes.

        With `lower`, your own `lower(model, inputs)` does the quantizing and lowering. With
        `program`, that finished program is judged instead, and held against the model.
        `state={input: output}` names the outputs that are fed back, and `methods={name: inputs}`
        takes the place of `inputs`. `device(program, inputs)` runs the `.pte` on your own board.
        """
        __tracebackhide__ = True
        return self._marked_test.run(
            model,
            inputs,
            kwargs=kwargs,
            calibration=calibration,
            evaluation=evaluation,
            metric=metric,
            quantizer=quantizer,
            quantize=quantize,
            quantized_io=quantized_io,
            transform_passes=transform_passes,
            strict=strict,
            lower=lower,
            dynamic_shapes=dynamic_shapes,
            program=program,
            state=state,
            methods=methods,
            device=device,
        )
