"""What the comparison of layers found over all samples."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...graphs.sources import place_of
from ...records.result import Divergence
from ..calls import Array, Call
from ..distances import Distances
from ..layer import layers_of, quantize_behind
from ..measurement import LayerFault, MeasuredLayers
from ..programs import Program
from ..quantization import Quantization
from ..reference import Sample
from .activations import Activation, steps_between
from .faults import Fault, find_faults
from .walk import Seen, Visit


def compare_layers(
    program: Program, calls: list[tuple[Sample, Call]], root: Path
) -> tuple[MeasuredLayers, dict[LayerFault, Array]]:
    """With what each layer at fault should hold.

    The calls' outputs are as the model has them, so dequantized where it dequantizes.
    """
    total = sum(not layer.is_input for layer in layers_of(program).values())
    if not total or any(call.activations is None for _, call in calls):
        return MeasuredLayers(total), {}
    counts, covered, faults = [], [], []
    expected_at: dict[LayerFault, Array] = {}
    for sequence in [calls] if program.state else [[call] for call in calls]:
        found, walk = find_faults(program, [_seen(program, *call) for call in sequence])
        described = {
            _described(fault, sequence[fault.visit.call][0].name, root): fault.visit.expected
            for fault in found
        }
        faults.append(tuple(described))
        expected_at |= described
        is_tight = not found and all(visit.is_tight for visit in walk.visits)
        for number, (sample, call) in enumerate(sequence):
            counts.append(sum(_was_compared(v) for v in walk.visits if v.call == number))
            if is_tight and all(map(_same, walk.outputs[number], call.outputs)):
                covered.append(sample.name)
    return MeasuredLayers(total, min(counts), tuple(faults), tuple(covered)), expected_at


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


def _described(fault: Fault, sample: str, root: Path) -> LayerFault:
    visit, visits = fault.visit, fault.walk.visits
    position = [each.key for each in visits].index(visit.key)
    limit, distances = float(visit.limit or 0), Distances.of(torch.tensor(visit.steps))
    divergence = Divergence(
        **vars(place_of(_op_at_fault(visit), root)),
        sample=sample,
        max_steps=float(visit.steps.max()),
        limit_steps=limit,
        elements=visit.steps.size,
        elements_off=distances.elements_beyond(limit),
        channels_off=distances.channels_beyond(limit),
        layers_before=sum(_was_compared(v) for v in visits[:position] if v.call == visit.call),
    )
    return LayerFault(fault.tolerated_from, position, divergence, distances)


def _op_at_fault(fault: Visit) -> Node:
    """A fused activation is at fault if applying it to the program's value mends that."""
    layer, quantization = fault.layer, fault.layer.quantization
    if layer.has_fused_activation:
        applied = layer.apply_last_op(quantization.dequantize(torch.tensor(fault.actual)))
        steps = steps_between(quantization.quantize(applied).numpy(), fault.expected)
        if steps.max() <= (fault.limit or 0):
            return layer.last_op
    return layer.main_op
