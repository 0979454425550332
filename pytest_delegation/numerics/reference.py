"""Run the PyTorch models: what to expect of the lowered program, and how much that proves."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..graphs.exported import called_op
from ..inputs.example import Inputs
from .limits import Choice, Expectation, expect
from .programs import Program
from .quantization import Quantization

_POOR_SQNR_DB = 10.0
_BEST_SQNR_DB = 200.0
_CHOICE_SIGNS = {"aten.argmax.default": 1, "aten.argmin.default": -1}


@dataclass(frozen=True)
class Sample:
    name: str
    leaves: tuple[Any, ...]
    # By position of the output; those that are no tensors, or empty, are left out.
    expected: dict[int, Expectation]


@dataclass(frozen=True)
class Reference:
    samples: tuple[Sample, ...]
    input_quantization: tuple[Quantization | None, ...]
    output_quantization: tuple[Quantization | None, ...]
    sqnr_db: float | None
    warnings: tuple[str, ...]


def build_reference(
    float_program: Program | None, program: Program, samples: dict[str, Inputs]
) -> Reference:
    """`program` is the one to be lowered; `float_program` is what it was quantized from."""
    models = _Models(float_program, program)
    built = tuple(
        Sample(name, inputs.leaves, models.expectations(inputs.leaves))
        for name, inputs in samples.items()
    )
    if not built[0].expected:
        raise ValueError("The model returns no tensor with elements, so nothing can be compared.")
    sqnr = models.sqnr(built)
    warnings = [
        f"Output {index}: SQNR is only {decibels:.1f} dB (quantized against float), so the "
        "comparison proves little. Calibrate with data like the real input."
        for index, decibels in sqnr.items()
        if decibels < _POOR_SQNR_DB
    ]
    warnings += [
        f"Output {index} is constant: it hardly depends on the input, so the comparison proves "
        "little. Use trained weights and real calibration data."
        for index in models.constant_outputs(built)
    ]
    return Reference(
        samples=built,
        input_quantization=models.input_quantization,
        output_quantization=tuple(map(Quantization.of, program.outputs)),
        sqnr_db=round(min(sqnr.values()), 1) if sqnr else None,
        warnings=tuple(warnings),
    )


def _measured_nodes(program: Program) -> list[Any]:
    """The outputs, with an argmax replaced by its scores, since a near tie can fall either way."""
    return [n.args[0] if called_op(n) in _CHOICE_SIGNS else n for n in program.outputs]


class _Models:
    def __init__(self, float_program: Program | None, program: Program) -> None:
        self._float_program = float_program
        self._program = program
        self._is_quantized = program.is_quantized
        self.input_quantization = tuple(map(Quantization.of_input, program.inputs))

    def expectations(self, leaves: tuple[Any, ...]) -> dict[int, Expectation]:
        outputs, nodes = self._program.outputs, _measured_nodes(self._program)
        values = self._program.values_of(leaves, [*outputs, *nodes])
        # An input beyond the calibrated range would inflate quantization's error, and the limit.
        clamped = [
            leaf.clamp(*quantization.float_range) if quantization else leaf
            for leaf, quantization in zip(leaves, self.input_quantization, strict=True)
        ]
        floats = self._float_values(clamped)
        expected = {}
        for index, (output, node) in enumerate(zip(outputs, nodes, strict=True)):
            value, measured = values[index], values[len(outputs) + index]
            if not isinstance(value, Tensor) or not value.numel():
                continue
            expected[index] = expect(
                measured,
                floats.get(index),
                Quantization.of(node),
                program_is_quantized=self._is_quantized,
            )
            if node is not output:
                dim = output.args[1] if len(output.args) > 1 else output.kwargs.get("dim")
                choice = Choice(measured.double() * _CHOICE_SIGNS[called_op(output)], dim)
                expected[index] = replace(expected[index], values=value, choice=choice)
        return expected

    def sqnr(self, samples: tuple[Sample, ...]) -> dict[int, float]:
        """Per output over all samples. Inputs are not clamped here: clipping is real error."""
        nodes = _measured_nodes(self._program)
        signal: dict[int, float] = {}
        noise: dict[int, float] = {}
        for sample in samples if self._float_program else ():
            quantized = self._program.values_of(sample.leaves, nodes)
            for index, value in self._float_values(sample.leaves).items():
                if value.is_floating_point() and index in sample.expected:
                    signal[index] = signal.get(index, 0.0) + _energy(value)
                    noise[index] = noise.get(index, 0.0) + _energy(value - quantized[index])
        return {index: _decibels(signal[index], noise[index]) for index in signal}

    def constant_outputs(self, samples: tuple[Sample, ...]) -> list[int]:
        """Outputs that stay within a step on the samples, on zeros and on noise."""
        example = samples[0]
        generator = torch.Generator().manual_seed(0)

        def varied(leaf: Any, quantization: Quantization | None, noisy: bool) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if not noisy:
                return torch.zeros_like(leaf)
            low, high = quantization.float_range if quantization else (-1.0, 1.0)
            is_float = leaf.is_floating_point()
            return leaf.clone().uniform_(low, high, generator=generator) if is_float else leaf

        nodes = _measured_nodes(self._program)
        pairs = list(zip(example.leaves, self.input_quantization, strict=True))
        trials = [sample.leaves for sample in samples]
        trials += [tuple(varied(*pair, noisy) for pair in pairs) for noisy in (True, False)]
        first = self._program.values_of(trials[0], nodes)
        constant = list(example.expected)
        for leaves in trials[1:]:
            if not constant:
                break
            try:
                other = self._program.values_of(leaves, nodes)
            except (RuntimeError, IndexError):
                # A made-up input may be invalid for this model, such as a zero divisor.
                continue
            constant = [i for i in constant if _alike(first[i], other[i], example.expected[i].step)]
        return constant

    def _float_values(self, leaves: Any) -> dict[int, Tensor]:
        if self._float_program is None:
            return {}
        values = self._float_program.values_of(leaves, _measured_nodes(self._float_program))
        return {index: value for index, value in enumerate(values) if isinstance(value, Tensor)}


def _alike(first: Tensor, other: Tensor, step: float) -> bool:
    slack = 1.01 * step if first.is_floating_point() else 0.0
    return first.shape == other.shape and torch.allclose(first.double(), other.double(), 0, slack)


def _energy(tensor: Tensor) -> float:
    return float(tensor.double().nan_to_num(0.0, 0.0, 0.0).square().sum())


def _decibels(signal: float, noise: float) -> float:
    if not noise or not signal:
        return -_BEST_SQNR_DB if noise else _BEST_SQNR_DB
    return max(-_BEST_SQNR_DB, min(_BEST_SQNR_DB, 10 * math.log10(signal / noise)))
