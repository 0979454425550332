"""Run a `.pte` on the user's own board, through their `device` function."""

import tempfile
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import DelegationSetupError, ToolError
from ...core.findings import FirmwareRun
from ...core.wording import counted
from ...upstream.blame import call_out
from ..program import Program
from .base import Firmware, Inference, output_sizes


@dataclass
class Device(Firmware):
    name = "device"
    function: Callable[[Path, list[bytes]], Sequence[bytes]]
    most_calls: int = Firmware.most_calls

    def infer(
        self, program: Program, calls: Sequence[Sequence[bytes]]
    ) -> Generator[Inference, None, None]:
        sizes = output_sizes(program)
        # The function gets a copy, even of a file of the user's, so it may move or change it.
        for inputs in calls:
            with tempfile.TemporaryDirectory(prefix="delegation-") as folder:
                for name, content in program.as_files().items():
                    Path(folder, name).write_bytes(content)
                try:
                    returned = call_out(self.function, Path(folder, "model.pte"), list(inputs))
                except (Exception, SystemExit) as error:
                    # A cable or a flashing tool may be at fault, so this is no verdict.
                    message = f"device raised {type(error).__name__}: {error}"
                    raise ToolError(message, inconclusive=True) from error
            yield Inference(_checked(returned, sizes), FirmwareRun(runner=self.name))


def _checked(returned: object, sizes: list[int]) -> list[bytes]:
    found = f"a value of type {type(returned).__name__}"
    if isinstance(returned, list | tuple):
        found = f"a list of {', '.join(type(each).__name__ for each in returned) or 'nothing'}"
        if returned and all(isinstance(each, bytes | bytearray | memoryview) for each in returned):
            outputs = list(map(bytes, returned))
            if list(map(len, outputs)) == sizes:
                return outputs
            found = f"the sizes {list(map(len, outputs))}"
    raise DelegationSetupError(
        f"device must return a list with the bytes of each output. This program has "
        f"{counted(len(sizes), 'output')}, of the sizes {sizes}, and device returned {found}. "
        "Take the sizes from the .pte that it is given, which may be a part of the model."
    )
