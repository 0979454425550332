"""How a model is to be lowered and compared, once."""

from dataclasses import dataclass

from ..backends.protocol import Target


@dataclass(frozen=True, kw_only=True)
class Case:
    target: Target
    layout: str
    numerics: str
    tolerance: float | None

    @property
    def id(self) -> str:
        return f"{self.target.id}-{self.layout}"
