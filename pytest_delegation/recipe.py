"""The settings of the user's production export."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .errors import DelegationSetupError, require_bool


@dataclass(frozen=True, kw_only=True)
class Recipe:
    quantizer: Callable[..., Any] | None = None
    quantize: bool = True
    quantized_io: bool = False
    transform_passes: Any = None
    strict: bool = True
    # The user's own function, in place of all the above but `quantized_io`.
    lower: Callable[..., Any] | None = None

    @property
    def wants_samples(self) -> bool:
        """Whether the `quantizer` function asks for the calibration data, besides the spec."""
        # Not every callable has a signature.
        with suppress(TypeError, ValueError):
            _, *others = inspect.signature(self.quantizer).parameters.values()  # type: ignore[arg-type]
            return any(each.name == "samples" and each.default is each.empty for each in others)
        return False

    def require_valid(self) -> None:
        for name in ("quantize", "quantized_io", "strict"):
            require_bool(name, getattr(self, name))
        if self.quantizer is not None and not callable(self.quantizer):
            raise DelegationSetupError(
                "quantizer must be a function from the target's compile spec to a quantizer, "
                f"not {type(self.quantizer).__name__}: write quantizer=lambda spec: ..."
            )
        if not self.quantize and self.quantizer:
            raise DelegationSetupError("quantize=False leaves quantizer unused. Drop one of them.")
        passes = self.transform_passes
        listed = isinstance(passes, list | tuple) and all(map(callable, passes))
        if not (passes is None or listed or isinstance(passes, dict) or hasattr(passes, "passes")):
            raise DelegationSetupError(
                f"transform_passes must be a list of passes, as in [MyPass()], not {passes!r}."
            )
