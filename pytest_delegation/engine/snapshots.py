"""A program as files. Later stages change programs in place, so each is written down at once."""

import io
from contextlib import suppress

import torch
from torch.export import ExportedProgram

from ..isolation.output import muted

# The stages from whose program a failure can be replayed.
_SAVED_STAGES = ("exported", "quantized")


def snapshot(stage: str, program: ExportedProgram) -> dict[str, bytes]:
    graph = program.graph_module.print_readable(print_output=False, include_stride=True)
    files = {f"graph_{stage}.txt": graph.encode(errors="replace")}
    if stage in _SAVED_STAGES:
        # Not every program can be saved, and that must not change the verdict.
        with suppress(Exception), muted():
            torch.export.save(program, saved := io.BytesIO())
            files[f"{stage}.pt2"] = saved.getvalue()
    return files
