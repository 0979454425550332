"""The graphs, programs and logs that the stages leave, for a case whose artifacts are wanted."""

import io
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch.export import ExportedProgram

from ..core.wording import of_method
from ..upstream.output import muted

# The stages from whose program a failure can be replayed.
_SAVED_STAGES = ("exported", "quantized")


class StageFiles:
    def __init__(self, *, are_wanted: bool = False, wants_program: bool = False) -> None:
        self.are_wanted = are_wanted
        # A bundle needs the serialized program, which the cache can hold, and no other file.
        self.wants_program = wants_program
        self.by_name: dict[str, bytes] = {}

    def keep(self, files: Mapping[str, bytes]) -> None:
        if self.are_wanted:
            self.by_name |= files

    def keep_program(self, stage: str, program: ExportedProgram, method: str | None = None) -> None:
        """Later stages change a program in place, so it is written down at once."""
        if not self.are_wanted:
            return
        graph = program.graph_module.print_readable(print_output=False, include_stride=True)
        name, text = f"graph_{stage}.txt", graph.encode(errors="replace")
        if method:
            text = self.by_name.get(name, b"") + f"# The method {method}\n".encode() + text
        self.by_name[name] = text
        if stage in _SAVED_STAGES:
            # Not every program can be saved, and that must not change the verdict.
            with suppress(Exception), muted():
                torch.export.save(program, saved := io.BytesIO())
                self.by_name[saved_name(stage, method)] = saved.getvalue()


def saved_name(stage: str, method: str | None) -> str:
    """A key of `by_name`. No file gets this name."""
    return f"{of_method(stage, method)}.pt2"


NO_FILES = StageFiles()
