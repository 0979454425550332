"""Why an op was left on the CPU. Upstream only logs it, and in pieces."""

import linecache
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from torch.export import ExportedProgram
from torch.fx import Node

from ..findings import CpuOp
from ..graphs.exported import is_dequantize, short_name
from ..graphs.run import Program
from ..graphs.sources import Frame, Site, frames_in, place_of, users_site

_META_KEY = "pytest_delegation_rejection"


def rejection_of(node: Node) -> str:
    """The reason on one line, or "" if none was noted."""
    return " ".join(node.meta.get(_META_KEY, "").split())


@contextmanager
def rejections_noted() -> Iterator[None]:
    """Keep a partitioner's first reason against a node for `rejection_of`."""
    from executorch.exir.backend.utils import WhyNoPartition, WhyNoPartitionReporter

    def noting(report: Callable[..., None]) -> Callable[..., None]:
        def note(reporter: object, node: Node, reason: str) -> None:
            node.meta.setdefault(_META_KEY, str(reason))
            report(reporter, node, reason)

        return note

    reporter = WhyNoPartitionReporter
    with (
        patch.object(reporter, "report_reject", noting(reporter.report_reject)),
        patch.object(WhyNoPartition, "__call__", noting(WhyNoPartition.__call__)),
    ):
        yield


# Code under `torch.no_grad()` or `torch.autocast()` is exported as a graph inside the graph.
# The quantizer does not look into it, and its ops lose their source lines on the way to the CPU.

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


FLOAT_BIAS = (
    "its weights are quantized, but its bias is a float. After QAT, folding a batch norm into a "
    "convolution with bias=False leaves it so. Give the convolution bias=True before training, or "
    "run ExecuTorch's QuantizeFusedConvBnBiasAtenPass after convert_pt2e."
)


def blamed_on_float_biases(ops: Sequence[CpuOp], program: Program, root: Path) -> tuple[CpuOp, ...]:
    convolutions = (node for node in program.graph.nodes if short_name(node).startswith("conv"))
    layers = {
        place_of(node, root).layer_key
        for node in convolutions
        if len(inputs := node.all_input_nodes) == 3
        and all(map(is_dequantize, inputs[:2]))
        and inputs[2] in program.stored
    }
    return tuple(
        replace(op, reason=FLOAT_BIAS) if "conv" in op.op and op.layer_key in layers else op
        for op in ops
    )
