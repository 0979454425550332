"""The public description of a backend that has no name among the targets."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ...records.arguments import with_constructor_checked
from ...records.errors import DelegationSetupError, require_bool


@with_constructor_checked
@dataclass(frozen=True)
class Backend:
    """Any ExecuTorch backend. `name` stands for it in test ids and reports.

    `partitioner()` returns its partitioner, or a list of them. `quantizer()` returns its
    quantizer; without one, the model is lowered as it is. `fold_quantize` is `convert_pt2e`'s.
    """

    name: str
    _: KW_ONLY
    partitioner: Callable[[], Any]
    quantizer: Callable[[], Any] | None = None
    fold_quantize: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w.-]*", self.name, re.ASCII):
            raise DelegationSetupError(
                "A Backend's name goes into test ids, so it takes only ASCII letters, digits, "
                f'"_", "." and "-", as in "core-ml": {self.name!r}.'
            )
        require_bool("fold_quantize", self.fold_quantize)
        _require_function("partitioner", self.partitioner, method="partition")
        if self.quantizer is not None:
            _require_function("quantizer", self.quantizer, method="annotate")


def _require_function(role: str, given: Any, method: str) -> None:
    wanted = f"{role} must be a function without arguments, as in {role}=lambda: My{role.title()}()"
    # A partitioner can itself be called. Each lowering needs a new one, since they keep state.
    if not callable(given) or (hasattr(given, method) and not inspect.isclass(given)):
        raise DelegationSetupError(f"{wanted}, not {type(given).__name__}.")
    try:
        # Not every callable has a signature.
        with suppress(ValueError):
            inspect.signature(given).bind()
    except TypeError as error:
        raise DelegationSetupError(f"{wanted}: {error}.") from None
