"""The settings of the user's production export."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .errors import DelegationSetupError, require_bool


@dataclass(frozen=True, kw_only=True)
class Recipe:
    quantizer: Callable[[Any], Any] | None = None
    quantize: bool = True
    quantized_io: bool = False
    transform_passes: Any = None
    strict: bool = True
    # The user's own function, in place of all the above but `quantized_io`.
    lower: Callable[..., Any] | None = None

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
