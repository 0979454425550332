"""The blocks of a model under `torch.no_grad()` or `torch.autocast()`.

Each is exported as a graph inside the graph. The quantizer does not look into such a graph, and its
ops lose their source lines on the way to the CPU.
"""

import linecache
import re
from dataclasses import replace
from pathlib import Path

from torch.export import ExportedProgram
from torch.fx import Node

from ..core.findings import CpuOp
from ..execute.graphs.exported import short_name
from ..execute.graphs.sources import Frame, Site, frames_in, users_site

_NOT_QUANTIZED = "The quantizer does not look into {}, so the op stays float."
# By the op that holds such a graph: what opens it in the source, and why its ops fall back.
_KINDS = {
    "wrap_with_set_grad_enabled": (
        r"(no|enable)_grad|set_grad_enabled",
        f"{_NOT_QUANTIZED.format('torch.no_grad()')} Remove that decorator or block, or put both "
        "the check and your export under torch.no_grad().",
    ),
    "wrap_with_autocast": (
        r"autocast",
        f"{_NOT_QUANTIZED.format('torch.autocast()')} Remove that decorator or block.",
    ),
}
# The decorators and `with` statements that open such blocks, by the keys of `_KINDS`.
ModeBlocks = dict[str, list[Site]]


def mode_blocks(program: ExportedProgram, root: Path) -> ModeBlocks:
    blocks: ModeBlocks = {}
    for node in program.graph.nodes:
        if short_name(node) in _KINDS:
            blocks.setdefault(short_name(node), []).append(_opening(node, root))
    return blocks


def blamed_on_its_block(op: CpuOp, blocks: ModeBlocks) -> CpuOp:
    if op.decomposed_from not in blocks:
        return op
    first, *others = dict.fromkeys(blocks[op.decomposed_from])
    reason = f"{str(op.reason).rstrip('.')}. {_KINDS[op.decomposed_from][1]}"
    if not others:
        op = replace(op, source=first.source, source_line=first.line)
    # The op does not say which of several blocks it came from.
    elif sources := [site.source for site in (first, *others) if site.source]:
        reason += f" The model has them at {', '.join(sources)}."
    return replace(op, decomposed_from=None, reason=reason)


def _opening(block: Node, root: Path) -> Site:
    """The nearest line that opens such a block, above the first op inside it or its callers."""
    attribute = next(node for node in block.all_input_nodes if node.op == "get_attr")
    inner = getattr(block.graph.owning_module, str(attribute.target)).graph
    trace = next(filter(None, (node.meta.get("stack_trace") for node in inner.nodes)), "")
    opens = re.compile(rf"\s*(@|with\b).*({_KINDS[short_name(block)][0]})")
    found = []
    for frame in frames_in(trace):
        is_above_def = False
        for number in range(frame.number, 0, -1):
            line = linecache.getline(frame.file, number)
            if opens.match(line):
                found.append(Frame(frame.file, number))
                break
            if is_above_def and not line.lstrip().startswith("@"):
                break
            is_above_def |= line.lstrip().startswith("def ")
    return users_site(found, root)
