"""Run the float model and the quantized model on the same data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...inputs.example import Inputs
from ..outputs import measured_nodes
from ..programs import Program, Run
from .data import JudgedData
from .hidden_losses import second_looks
from .parts import parts_of
from .tally import Tally

_SHUFFLES = 4


@dataclass(frozen=True)
class Measurement:
    samples: int
    tallies: list[Tally]
    agreement: float | None


def measure(float_program: Program, program: Program, data: JudgedData) -> Measurement:
    """Each sample starts from the model's initial state."""
    tallies = list(_tallies(float_program))
    samples = 0
    agreeing: list[float] = []
    for number, (sample, rows) in enumerate(data.with_real_rows()):
        (exact_first, *exact), (rounded_first, *rounded) = (
            each.values_of(sample.leaves, [each.outputs[0], *measured_nodes(each)])
            for each in (float_program, program)
        )
        _add_masks(tallies, float_program, sample, exact)
        batch = sample.batch_size or 1
        samples += rows
        for tally in tallies:
            # The size of an output such as that of `nonzero` can change with its values.
            if exact[tally.output].shape == rounded[tally.output].shape:
                tally.add(number, exact[tally.output], rounded[tally.output], batch, rows)
        agreeing += _agreement(exact_first, rounded_first, batch)[:rows]
    tallies = [tally for tally in tallies if tally.is_telling]
    if few := [tally for tally in tallies if tally.has_few_values]:
        typical = _on_like_inputs(float_program, data.sample(0))
        for tally in few:
            tally.note_typical([outputs[tally.output] for outputs in typical])
    return Measurement(samples, tallies, sum(agreeing) / len(agreeing) if agreeing else None)


def _tallies(float_program: Program) -> Iterator[Tally]:
    for index, node in enumerate(measured_nodes(float_program)):
        value = getattr(node, "meta", {}).get("val")
        if isinstance(value, Tensor) and value.is_floating_point():
            yield (whole := Tally(index, None, None))
            yield from second_looks(whole, value)
            yield from (Tally(index, name, mask) for name, mask in parts_of(node).items())


def _add_masks(tallies: list[Tally], program: Program, sample: Inputs, outputs: list[Any]) -> None:
    """Find the parts anew in outputs of a new size, which dynamic shapes allow."""
    lacking = [t for t in tallies if t.masks and outputs[t.output].shape not in t.masks]
    if not lacking:
        return
    run = Run(program)
    values = ((node, run.env[node]) for node in run.steps(sample.leaves))
    shapes = {node: value.shape for node, value in values if isinstance(value, Tensor)}
    for index, node in enumerate(measured_nodes(program)):
        own = [tally for tally in lacking if tally.output == index]
        if own and len(masks := parts_of(node, shapes).values()) == len(own):
            for tally, mask in zip(own, masks, strict=True):
                tally.masks[mask.shape] = mask


def _agreement(exact: Any, rounded: Any, batch: int) -> list[float]:
    """For each row, the share of its top classes that are the same."""
    if not isinstance(exact, Tensor) or not exact.numel() or exact.shape != rounded.shape:
        return []
    is_batched = exact.shape[:1] == (batch,)
    if exact.is_floating_point():
        wide = [dim for dim in range(is_batched, exact.ndim) if exact.shape[dim] > 1]
        if not wide:
            return []
        exact, rounded = exact.argmax(wide[0]), rounded.argmax(wide[0])
    same = (exact == rounded).reshape(batch if is_batched else 1, -1)
    return list(same.double().mean(1).tolist())


def _on_like_inputs(float_program: Program, sample: Inputs) -> list[list[Any]]:
    """The outputs when the sample's float values are shuffled."""
    generator = torch.Generator().manual_seed(0)

    def shuffled(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        values = tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)]
        return torch.empty_like(tensor).copy_(values.reshape(tensor.shape))

    nodes = measured_nodes(float_program)
    return [float_program.values_of(sample.map(shuffled).leaves, nodes) for _ in range(_SHUFFLES)]
