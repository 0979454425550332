"""What all firmware has in common: it takes the bytes of the inputs, and gives those of outputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any, ClassVar, NamedTuple

from ...core.errors import ToolError, Uncacheable
from ...core.findings import FirmwareRun
from ..layouts import from_bytes, size_in_bytes, to_bytes
from ..program import Program
from ..runner import Runner, Trace

# The only method that Arm's runners call, and that a `device` function is given.
METHOD = "forward"


class Inference(NamedTuple):
    # One for each output of the method. That of a number is empty.
    outputs: Sequence[bytes]
    # What the firmware has measured.
    figures: FirmwareRun


def output_sizes(program: Program) -> list[int]:
    """The length of each of an inference's `outputs`."""
    return [size_in_bytes(each) if each else 0 for each in program.outline.outputs_of(METHOD)]


class CannotTake(ToolError):
    """The firmware lacks what the program needs. That says nothing against the program."""

    def __init__(self, firmware: str, reason: str) -> None:
        message = (
            f"{firmware} cannot run this program, so there is no verdict: {reason}.\n"
            'To judge it by the host\'s run alone, set numerics="host".'
        )
        super().__init__(message, inconclusive=True)


class Firmware(ABC):
    name: ClassVar[str]
    # Whether a call finds the model's buffers as the call before it has left them.
    keeps_state: ClassVar[bool] = False
    # How many samples a check spends on it.
    most_calls = 2
    # What it has printed in all runs.
    log = ""

    @abstractmethod
    def infer(
        self, program: Program, calls: Sequence[Sequence[bytes]]
    ) -> Generator[Inference, None, None]:
        """Make the calls one by one. Raises `RunFailed` if the program itself goes wrong."""

    def fingerprint(self) -> object:
        """All of it that can change a finding, for the cache's keys."""
        raise Uncacheable(f"No key covers the {self.name.upper()} and its runner")

    def run(
        self, program: Program, calls: Sequence[Sequence[Any]]
    ) -> Generator[tuple[list[Any], FirmwareRun], None, None]:
        """`infer` for tensors. An output that is no tensor is None."""
        takes, gives = program.outline.inputs_of(METHOD), program.outline.outputs_of(METHOD)
        encoded = [
            [to_bytes(x, spec.dim_order) if spec else b"" for x, spec in pairs]
            for pairs in (zip(inputs, takes, strict=True) for inputs in calls)
        ]
        with closing(self.infer(program, encoded)) as inferences:
            for outputs, figures in inferences:
                pairs = zip(outputs, gives, strict=True)
                yield [spec and from_bytes(data, spec) for data, spec in pairs], figures


class FirmwareRunner(Runner):
    """Each call starts the firmware anew, so no state lasts."""

    def __init__(self, firmware: Firmware, program: Program) -> None:
        self.name, self._firmware, self._program = firmware.name, firmware, program

    def reset(self) -> None:
        """Every call begins in the initial state already."""

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        ((outputs, figures),) = self._firmware.run(self._program, [inputs])
        self.trace = Trace(firmware=figures)
        return outputs
