"""The two ways in which a run ends early."""

from typing import Literal

# The faults by which a known fault of Vela can be told.
Symptom = Literal["lost_accumulators", "write_outside", "wide_reduce_sum", "indexed_row"]


class ProgramFault(Exception):
    """The commands do something that cannot be right. The text is a sentence less its subject."""

    def __init__(self, text: str, symptom: Symptom | None = None) -> None:
        super().__init__(text)
        self.symptom = symptom


class CannotRun(Exception):
    """The commands use something that is not written here. That says nothing against them."""
