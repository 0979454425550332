"""What the comparison of layers found over all samples."""

from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...graphs.sources import place_of
from ...records.result import Divergence
from ..calls import Array, Call
from ..layer import layers_of, quantize_behind
from ..limits import channels_of
from ..programs import Program
from ..quantization import Quantization
from ..reference import Sample
from .activations import Activation, steps_between
from .faults import first_fault
from .walk import Seen, Visit, Walk


@dataclass(frozen=True)
class LayerFindings:
    total: int
    # The fewest on any sample.
    compared: int = 0
    divergence: Divergence | None = None
    # What the layer at fault should hold.
    expected: Array | None = None
    # The samples on which the layers account for all that the program returns.
    covered: frozenset[str] = frozenset()


def compare_layers(
    program: Program, calls: list[tuple[Sample, Call]], tolerance: float | None, root: Path
) -> LayerFindings:
    """The calls' outputs are as the model has them, so dequantized where it dequantizes."""
    total = sum(not layer.is_input for layer in layers_of(program).values())
    if not total or any(call.activations is None for _, call in calls):
        return LayerFindings(total)
    counts, covered, faults = [], set(), []
    for sequence in [calls] if program.state else [[call] for call in calls]:
        seen = [_seen(program, sample, call) for sample, call in sequence]
        walk, fault = first_fault(program, seen, tolerance or 0)
        if fault:
            position = [visit.key for visit in walk.visits].index(fault.key)
            name = sequence[fault.call][0].name
            found = _divergence(fault, walk, name, tolerance or 0, root)
            findings = LayerFindings(total, found.layers_before + 1, found, fault.expected)
            faults.append(((position, -found.max_steps), findings))
            continue
        is_tight = all(visit.is_tight for visit in walk.visits)
        for number, (sample, call) in enumerate(sequence):
            counts.append(sum(_was_compared(v) for v in walk.visits if v.call == number))
            if is_tight and all(map(_same, walk.outputs[number], call.outputs)):
                covered.add(sample.name)
    if faults:
        # The earliest layer, on the sample on which it is worst.
        return replace(min(faults, key=itemgetter(0))[1], covered=frozenset(covered))
    return LayerFindings(total, min(counts), covered=frozenset(covered))


def _seen(program: Program, sample: Sample, call: Call) -> Seen:
    returned: dict[Node, Array] = {}
    for node, value in zip(program.outputs, call.outputs, strict=True):
        if (source := quantize_behind(node)) and (quantization := Quantization.of(node)):
            returned[source] = quantization.quantize(value.float()).numpy()
    activations = [Activation(forms) for forms in call.activations or () if forms[0].size]
    return Seen(sample.leaves, activations, returned)


def _was_compared(visit: Visit) -> bool:
    return visit.actual is not None and visit.limit is not None


def _same(expected: Any, actual: Any) -> bool:
    if not isinstance(expected, Tensor):
        return True
    return torch.allclose(expected.double(), actual.double(), equal_nan=True)


def _divergence(fault: Visit, walk: Walk, sample: str, tolerance: float, root: Path) -> Divergence:
    limit = max(fault.limit or 0, tolerance)
    off = torch.tensor(fault.steps > limit)
    in_call = [visit for visit in walk.visits if visit.call == fault.call]
    before = in_call[: [visit.key for visit in in_call].index(fault.key)]
    return Divergence(
        **vars(place_of(_op_at_fault(fault), root)),
        sample=sample,
        max_steps=float(fault.steps.max()),
        limit_steps=float(limit),
        elements=off.numel(),
        elements_off=int(off.sum()),
        channels_off=channels_of(off),
        layers_before=sum(map(_was_compared, before)),
    )


def _op_at_fault(fault: Visit) -> Node:
    """A fused activation is at fault if applying it to the program's value mends that."""
    layer, quantization = fault.layer, fault.layer.quantization
    if layer.has_fused_activation:
        applied = layer.apply_last_op(quantization.dequantize(torch.tensor(fault.actual)))
        steps = steps_between(quantization.quantize(applied).numpy(), fault.expected)
        if steps.max() <= (fault.limit or 0):
            return layer.last_op
    return layer.main_op
