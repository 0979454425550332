"""Why an op stays on the CPU, in our own words where Arm's partitioners would mislead."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch.export import ExportedProgram

from ..core.findings import Cause, CpuOp
from ..execute.graphs.exported import all_nodes, short_name
from ..execute.graphs.sources import place_of
from ..upstream.messages import cause_in

_SCHEMA = re.compile(r"<EdgeOpOverload: ([\w.]+)>: schema = .*? -> (\(.*?\)|\S+)")
_LOOKUP = "aten.index_select.default"


def in_plain_words(
    ops: Sequence[CpuOp], exported: ExportedProgram, root: Path, device: str
) -> tuple[CpuOp, ...]:
    placed = _with_embeddings_placed(ops, exported, root)
    return tuple(replace(op, reason=_reason(op, device) or None) for op in placed)


def _reason(op: CpuOp, device: str) -> str:
    reason = _SCHEMA.sub(r"\1", op.reason or "")
    is_unsupported = cause_in(reason) == Cause.UNSUPPORTED_OP
    if op.op.startswith(("aten.argmax.", "aten.argmin.")):
        return (
            f"it gives int64 indices, which the {device} does not have. A cast only adds a CPU op."
        )
    if "batch_norm" in op.op and is_unsupported:
        return (
            f"batch norm reaches the {device} only by being folded into a convolution, "
            "so it must come straight after one"
        )
    return f"the backend does not support it ({reason})" if is_unsupported else reason


def _with_embeddings_placed(
    ops: Sequence[CpuOp], exported: ExportedProgram, root: Path
) -> list[CpuOp]:
    """The quantizer turns an embedding into a lookup that has no module or line."""
    places = [place_of(n, root) for n in all_nodes(exported) if short_name(n) == "embedding"]
    lookups = [n for n, op in enumerate(ops) if op.op == _LOOKUP and not op.where]
    placed = list(ops)
    if len(lookups) == len(places):
        for n, place in zip(lookups, places, strict=True):
            where = vars(replace(place, op=_LOOKUP))
            placed[n] = replace(ops[n], **where, decomposed_from="embedding")
    return placed
