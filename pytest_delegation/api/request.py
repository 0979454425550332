"""What a user asks to have checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..records.recipe import Recipe


@dataclass(frozen=True)
class Request:
    """The arguments of `delegation.check` as they were given, not yet validated."""

    model: Any
    inputs: object = None
    kwargs: Mapping[str, Any] | None = None
    calibration: object = None
    recipe: Recipe = field(default_factory=Recipe)
    evaluation: object = None
    metric: Any = None
    dynamic_shapes: Any = None
