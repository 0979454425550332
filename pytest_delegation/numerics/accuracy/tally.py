"""Collect signal and noise of one output, or one part of it, sample by sample."""

import math
import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from ...inputs.ranges import Span
from ...records.result import OutputAccuracy
from ..sqnr import decibels, energy, error

# The smallest scale that the common quantizers choose is 2 ** -12.
_VANISHED = 2**-11
# With fewer values than this, all of them may lie near zero by chance.
_FEW_VALUES = 8
# They are then taken to have at least this share of the energy that they have on like inputs.
_SHARE_OF_TYPICAL = 1 / 16


@dataclass(frozen=True)
class Row:
    sample: int
    signal: float
    noise: float


class Tally:
    def __init__(self, output: int, part: str | None, mask: Tensor | None) -> None:
        self.output = output
        self._part = part
        # Of a part, by the shape of the whole output.
        self.masks = {} if mask is None else {mask.shape: mask}
        self._rows: list[Row] = []
        self._values = 0
        self._least_signal = 0.0
        self._exact = self._rounded = Span(math.inf, -math.inf)

    def select(self, output: Tensor) -> Tensor:
        mask = self.masks.get(output.shape)
        return output if mask is None else output[mask]

    def add(self, sample: int, exact: Tensor, rounded: Tensor, batch: int, real_rows: int) -> None:
        """Each row of a batch counts as a sample of its own."""
        rows = batch if exact.shape[:1] == (batch,) else 1
        mask = (
            self.masks.get(exact.shape) if self.masks else torch.ones_like(exact, dtype=torch.bool)
        )
        if mask is None:
            # The part was not found at this size.
            return
        split = (tensor.reshape(rows, -1)[:real_rows] for tensor in (exact, rounded, mask))
        for exact_row, rounded_row, kept in zip(*split, strict=True):
            one, other = exact_row[kept], rounded_row[kept]
            if one.numel():
                self._rows.append(Row(sample, energy(one), energy(error(one, other))))
                self._values += one.numel()
                self._exact |= Span.of(one)
                self._rounded |= Span.of(other)

    @property
    def is_telling(self) -> bool:
        return bool(self._rows)

    @property
    def has_few_values(self) -> bool:
        return self._values < _FEW_VALUES

    @property
    def typical_power(self) -> float:
        """The signal of one value, in the median row."""
        return statistics.median(row.signal for row in self._rows) * len(self._rows) / self._values

    def note_typical(self, outputs: list[Tensor]) -> None:
        typical = statistics.fmean(energy(self.select(output)) for output in outputs)
        self._least_signal = typical * _SHARE_OF_TYPICAL

    def median(self) -> tuple[float, int]:
        """The median SQNR, which no one sample can sway, and the sample that has it."""
        least = self._least_signal
        if self._exact.low >= 0 and 0.5 <= self._exact.high <= 1:
            # A probability is rightly lost where it is near zero, which may be on most samples.
            least = max(least, statistics.fmean(row.signal for row in self._rows))
        rows = [row for row in self._rows if row.signal] or self._rows
        return statistics.median_low(
            (round(decibels(max(row.signal, least), row.noise), 1) + 0.0, row.sample)
            for row in rows
        )

    def result(self, *, input_is_constant: bool) -> OutputAccuracy:
        exact, rounded = self._exact, self._rounded
        collapsed = exact.width and not rounded.width
        return OutputAccuracy(
            output=self.output,
            part=self._part,
            sqnr_db=self.median()[0],
            values=self._values,
            collapsed_to=f"{rounded.low + 0.0:.3g}" if collapsed else None,
            proves_little=input_is_constant or exact.peak < _VANISHED,
        )
