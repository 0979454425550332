"""Why an op stays on the CPU, in our own words where the Arm backend's would mislead."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch.export import ExportedProgram

from ...graphs.exported import all_nodes, short_name
from ...graphs.sources import place_of
from ...records.result import CpuOp

_UNSUPPORTED = "Not included in BaseTOSASupportList"
_SCHEMA = re.compile(r"<EdgeOpOverload: ([\w.]+)>: schema = .*? -> (\(.*?\)|\S+)")
_NEEDS_QUANTIZING = "the NPU computes in integers only, so it needs a quantized model"
_LOOKUP = "aten.index_select.default"


def in_plain_words(
    ops: Sequence[CpuOp], exported: ExportedProgram, root: Path, *, quantized: bool
) -> tuple[CpuOp, ...]:
    placed = _with_embeddings_placed(ops, exported, root)
    return tuple(replace(op, reason=_reason(op, quantized) or None) for op in placed)


def _reason(op: CpuOp, quantized: bool) -> str:
    reason = _SCHEMA.sub(r"\1", op.reason or "")
    if not quantized and op.op.startswith(("aten.", "dim_order_ops.")):
        return _NEEDS_QUANTIZING
    if op.op.startswith(("aten.argmax.", "aten.argmin.")):
        return "it gives int64 indices, which the NPU does not have. A cast only adds a CPU op."
    if "batch_norm" in op.op and _UNSUPPORTED in reason:
        return (
            "batch norm reaches the NPU only by being folded into a convolution, "
            "so it must come straight after one"
        )
    return f"the backend does not support it ({reason})" if _UNSUPPORTED in reason else reason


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
