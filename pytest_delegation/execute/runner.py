"""A `Runner` runs a model in any of its forms: as a graph, as a `.pte`, or on a simulator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ..core.errors import ToolError
from ..core.findings import FirmwareRun

Array = np.ndarray[Any, Any]
Buffers = Mapping[str, Tensor]
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Trace:
    """What a runner saw inside one call. A part is None if the runner cannot see it."""

    # Each 8- or 16-bit value that the program computed, in all the shapes and dim orders that
    # the program moved it into.
    activations: Sequence[Sequence[Array]] | None = None
    # The buffers that the program updates, by name.
    buffers_before: Buffers | None = None
    buffers_after: Buffers | None = None
    npu_operations: int = 0
    firmware: FirmwareRun | None = None


class Runner(ABC):
    """A runner starts in the model's initial state, and keeps its state from call to call."""

    # What a report calls the runner.
    name = ""
    # The trace of the last call.
    trace = Trace()

    @abstractmethod
    def reset(self) -> None:
        """Go back to the initial state."""

    @abstractmethod
    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        """The flat outputs for the flat inputs."""


def model_outputs(outputs: Sequence[T], count: int) -> Sequence[T]:
    """The `count` outputs that are the model's. A program returns the inputs it writes to first."""
    return outputs[max(0, len(outputs) - count) :]


class NotRunnable(ToolError):
    """The program needs something that the host lacks. `need` completes "It has ..."."""

    def __init__(self, need: str) -> None:
        super().__init__(f"The program cannot run on the host: it has {need}", transient=False)
        self.need = need


class KernelFailed(NotRunnable):
    """A kernel has refused one input. The program may run on another."""


class RunFailed(ToolError):
    """The program itself went wrong. Unless that `is_certain`, its input may be to blame."""

    def __init__(self, problem: str, *, is_certain: bool = False, transient: bool = False) -> None:
        super().__init__(problem, transient=transient)
        self.is_certain = is_certain
