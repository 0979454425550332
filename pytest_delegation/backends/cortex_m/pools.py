"""Which argument keeps a max pool from its CMSIS-NN kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from torch.export import ExportedProgram
from torch.fx import Node

from ...core.findings import CpuOp
from ...execute.graphs.exported import all_nodes, named_arguments, short_name
from ...execute.graphs.sources import place_of


def blamed_on_arguments(
    ops: Sequence[CpuOp], exported: ExportedProgram, root: Path
) -> Iterator[CpuOp]:
    pools = (node for node in all_nodes(exported) if short_name(node).startswith("max_pool"))
    reasons = {place_of(node, root).layer_key: why for node in pools if (why := _refusal(node))}
    for op in ops:
        reason = reasons.get(op.layer_key) if "max_pool" in op.op else None
        yield replace(op, reason=reason) if reason else op


def _refusal(pool: Node) -> str | None:
    arguments = named_arguments(pool)
    refused = {
        "ceil_mode=True": arguments.get("ceil_mode"),
        "dilation": max(arguments.get("dilation") or [1]) > 1,
    }
    names = " or ".join(name for name, is_set in refused.items() if is_set)
    return f"CMSIS-NN's kernel for it does not take {names}" if names else None
