"""One target and layout for a model, and how to compare its numbers there."""

from dataclasses import dataclass

from ..backends.protocol import Target


@dataclass(frozen=True, kw_only=True)
class Case:
    target: Target
    layout: str
    numerics: str
    tolerance: float | None
    # The names of the limits that the user has set, for which accuracy must be measured.
    accuracy_limits: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        return f"{self.target.id}-{self.layout}"
