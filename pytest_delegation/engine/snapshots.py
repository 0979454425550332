"""A program as files. Later stages change programs in place, so each is written down at once."""

import io
from contextlib import suppress

import numpy as np
import torch
from torch.export import ExportedProgram

from ..isolation.output import muted
from ..numerics.calls import Array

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


def expected_layer(values: Array | None) -> dict[str, bytes]:
    if values is None:
        return {}
    np.save(saved := io.BytesIO(), values)
    return {"expected_layer.npy": saved.getvalue()}
