"""Prepare, calibrate and convert."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from ..graphs.exported import as_module
from ..inputs.example import Inputs
from . import shortcuts


def quantized_module(
    exported: ExportedProgram,
    quantizer: Any,
    samples: Iterable[Inputs],
    known_ranges: shortcuts.KnownRanges | None,
) -> GraphModule:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    with shortcuts.forward_compiled_on_use():
        prepared = prepare_pt2e(as_module(exported), quantizer)
    _calibrate(prepared, samples)
    with nullcontext() if known_ranges is None else shortcuts.range_searches_kept(known_ranges):
        converted: GraphModule = convert_pt2e(prepared)
    return converted


def _calibrate(prepared: GraphModule, samples: Iterable[Inputs]) -> None:
    """A stateful model gets its first state back, because it is compared from there."""
    read = {node.target for node in prepared.graph.find_nodes(op="get_attr")}
    state = [(buffer, buffer.clone()) for name, buffer in prepared.named_buffers() if name in read]
    with torch.no_grad():
        for sample in samples:
            sample.pass_to(prepared)
        for buffer, initial in state:
            if not torch.equal(buffer, initial):
                buffer.copy_(initial)
