"""Collect signal and noise of one output, or one part of it, sample by sample."""

import copy
import math
import statistics
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Size, Tensor
from torch.fx import Node, map_arg

from ...core.findings import Outlier, OutputAccuracy
from ...core.options import DEFAULT_MIN_SQNR, POOR_SQNR
from ...execute.compare import decibels, energy, error
from ...execute.graphs.exported import short_name, traced_shape, traced_size
from ...execute.graphs.quantization import Span
from .limits import far_below

# The smallest scale that the common quantizers choose is 2 ** -12.
_VANISHED = 2**-11
# With fewer values than this, all of them may lie near zero by chance.
_FEW_VALUES = 8
# So few values count as having at least this share of their energy on like inputs.
_SHARE_OF_TYPICAL = 1 / 16


@dataclass(frozen=True)
class Row:
    # The number of its call.
    sample: int
    # The rows of the data that this stands for: one, unless the output has no batch dim.
    numbers: range
    signal: float
    noise: float


class SqnrMeter:
    def __init__(self, output: int, part: str | None, mask: Tensor | None) -> None:
        self.output = output
        self._part = part
        # A part's mask for each shape that the whole output has had.
        self.masks = {} if mask is None else {mask.shape: mask}
        self._rows: list[Row] = []
        self._values = 0
        self._least_signal = 0.0
        self._exact = self._rounded = Span(math.inf, -math.inf)

    def select(self, output: Tensor) -> Tensor:
        mask = self.masks.get(output.shape)
        return output if mask is None else output[mask]

    def add(
        self, sample: int, exact: Tensor, rounded: Tensor, batch: int, real_rows: range
    ) -> None:
        """Each row of a batch counts as a sample of its own. `real_rows` are their numbers."""
        rows = batch if exact.shape[:1] == (batch,) else 1
        mask = (
            self.masks.get(exact.shape) if self.masks else torch.ones_like(exact, dtype=torch.bool)
        )
        if mask is None:
            # The part was not found at this size.
            return
        split = (tensor.reshape(rows, -1)[: len(real_rows)] for tensor in (exact, rounded, mask))
        for row, (exact_row, rounded_row, kept) in enumerate(zip(*split, strict=True)):
            one, other = exact_row[kept], rounded_row[kept]
            if one.numel():
                numbers = real_rows[row : row + 1] if rows > 1 else real_rows
                self._rows.append(Row(sample, numbers, energy(one), energy(error(one, other))))
                self._values += one.numel()
                self._exact |= Span.of(one)
                self._rounded |= Span.of(other)

    @property
    def is_whole(self) -> bool:
        return self._part is None

    def of_samples(self, samples: Container[int], part: str) -> "SqnrMeter":
        """The same, counted on some of the samples only."""
        some = copy.copy(self)
        some._part, some._rows = part, [row for row in self._rows if row.sample in samples]
        some._values = self._values * len(some._rows) // (len(self._rows) or 1)
        return some

    @property
    def is_worth_reporting(self) -> bool:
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
        least = self._signal_floor()
        rows = [row for row in self._rows if row.signal] or self._rows
        return statistics.median_low((_sqnr(row, least), row.sample) for row in rows)

    def _signal_floor(self) -> float:
        if self._exact.low >= 0 and 0.5 <= self._exact.high <= 1:
            # A probability is rightly lost where it is near zero, which may be on most samples.
            return max(self._least_signal, statistics.fmean(row.signal for row in self._rows))
        return self._least_signal

    def outliers(self) -> list[tuple[float, Row]]:
        """The rows far below the median with their SQNR, the worst first.

        A quiet sample has as much noise as any other, and less signal. So that is no outlier:
        each is taken to have at least the signal of the median row.
        """
        signals = [row.signal for row in self._rows if row.signal] or [0.0]
        least, below = (
            max(self._signal_floor(), statistics.median(signals)),
            far_below(self.median()[0]),
        )
        found = ((_sqnr(row, least), row) for row in self._rows)
        return sorted((each for each in found if each[0] < below), key=lambda each: each[0])

    def result(self, *, input_is_constant: bool) -> OutputAccuracy:
        exact, rounded = self._exact, self._rounded
        collapsed = exact.width and not rounded.width
        return OutputAccuracy(
            output=self.output,
            part=self._part,
            sqnr_db=self.median()[0],
            values=self._values,
            outliers=tuple(
                Outlier(sample=n, sqnr_db=db) for db, row in self.outliers() for n in row.numbers
            ),
            collapsed_to=f"{rounded.low + 0.0:.3g}" if collapsed else None,
            proves_little=input_is_constant or exact.peak < _VANISHED,
        )


def _sqnr(row: Row, least_signal: float) -> float:
    return round(decibels(max(row.signal, least_signal), row.noise), 1) + 0.0


# Other ways to count an output, for losses that its plain SQNR hides.

# Fewer values than this are as likely to be coordinates as scores or features.
_LEAST_WIDTH = 8
# What is counted must have this share of the output's energy, or it may rightly be lost.
_CLEAR_SHARE = 1 / 64
_HIDDEN_DB = 3.0


def alternative_meters(whole: SqnrMeter, value: Tensor) -> Iterator[SqnrMeter]:
    if value.ndim in (2, 3) and traced_size(value.shape[-1]) >= _LEAST_WIDTH:
        yield _Centred(whole, "around its mean") if value.ndim == 2 else _ByRow(whole, "most rows")


class _AlternativeMeter(SqnrMeter):
    def __init__(self, whole: SqnrMeter, name: str) -> None:
        super().__init__(whole.output, name, None)
        self._whole = whole

    @property
    def is_worth_reporting(self) -> bool:
        return (
            super().is_worth_reporting
            and self.typical_power >= self._whole.typical_power * _CLEAR_SHARE
            and self._finds_more(self.median()[0], self._whole.median()[0])
        )

    def outliers(self) -> list[tuple[float, Row]]:
        """The whole output has them."""
        return []

    @staticmethod
    def _finds_more(own: float, whole: float) -> bool:
        return own < DEFAULT_MIN_SQNR <= whole or own < min(POOR_SQNR, whole - _HIDDEN_DB)


class _Centred(_AlternativeMeter):
    """An offset that all scores share picks no class, but counts as signal."""

    def select(self, output: Tensor) -> Tensor:
        return output - output.mean(1, keepdim=True)

    def add(
        self, sample: int, exact: Tensor, rounded: Tensor, batch: int, real_rows: range
    ) -> None:
        super().add(sample, self.select(exact), self.select(rounded), batch, real_rows)


class _ByRow(_AlternativeMeter):
    """A few large tokens of a sequence can drown all the others."""

    def add(
        self, sample: int, exact: Tensor, rounded: Tensor, batch: int, real_rows: range
    ) -> None:
        if exact.numel():
            rows = exact.shape[0] * exact.shape[1]
            real = range(rows * len(real_rows) // batch)
            super().add(sample, exact.flatten(0, 1), rounded.flatten(0, 1), rows, real)


# Cut an output into the operands of the `cat` and `stack` ops that it was put together from.


_JOINS = ("cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack", "column_stack")
_MOVES = (
    *("permute", "transpose", "swapaxes", "movedim", "t", "mT", "numpy_T", "flip", "roll"),
    *("flatten", "unflatten", "squeeze", "unsqueeze", "slice", "select", "narrow"),
    *("expand", "repeat", "pixel_shuffle"),
)
_RESHAPES = ("view", "reshape", "_unsafe_view", "view_as", "reshape_as")
_KEEPS_POSITIONS = ("contiguous", "clone", "detach", "alias", "to", "dropout")


def parts_of(output: Any, shapes: Mapping[Node, Size] | None = None) -> dict[str, Tensor]:
    """A mask for each part, by its name. Empty for an output that is all of a piece.

    `shapes` are those of one call, if they are not the traced ones.
    """
    labels = _Labels(shapes or {}).of(output)
    if labels is None or len(present := labels.unique().tolist()) < 2:
        return {}
    masks = [labels == label for label in present]
    return {_slab(mask) or f"part {n + 1} of {len(masks)}": mask for n, mask in enumerate(masks)}


class _Labels:
    """Sends a tensor of operand numbers through the ops that follow a join."""

    def __init__(self, shapes: Mapping[Node, Size]) -> None:
        self._shapes = shapes
        self._numbers = count()
        self._known: dict[Node, Tensor | None] = {}

    def of(self, node: Any) -> Tensor | None:
        if self._shape(node) is None:
            return None
        if node not in self._known:
            self._known[node] = self._follow(node)
        return self._known[node]

    def _follow(self, node: Any) -> Tensor | None:
        name, sources = short_name(node), node.all_input_nodes
        if name in _JOINS and all(self._shape(source) is not None for source in sources):
            args, kwargs = map_arg((node.args, node.kwargs), self._of_operand)
            return node.target(*args, **kwargs)  # type: ignore[no-any-return]
        if name in (*_MOVES, *_RESHAPES) and (labels := self.of(sources[0])) is not None:
            if name in _RESHAPES:
                return labels.reshape(self._shape(node) or ())
            return node.target(labels, *node.args[1:], **node.kwargs) if len(sources) == 1 else None
        if name in _KEEPS_POSITIONS or torch.Tag.pointwise in getattr(node.target, "tags", ()):
            alike = (
                self.of(source) for source in sources if self._shape(source) == self._shape(node)
            )
            return next((labels for labels in alike if labels is not None), None)
        return None

    def _shape(self, node: Any) -> tuple[int, ...] | None:
        traced = traced_shape(node.meta.get("val")) if isinstance(node, Node) else None
        return traced and tuple(self._shapes.get(node, traced))

    def _of_operand(self, node: Node) -> Tensor:
        labels = self.of(node)
        return (
            torch.full(self._shape(node) or (), next(self._numbers)) if labels is None else labels
        )


def _slab(mask: Tensor) -> str | None:
    """The name of a part that is one range of one dim."""
    positions = mask.nonzero()
    for dim, size in enumerate(mask.shape):
        first, last = int(positions[:, dim].min()), int(positions[:, dim].max())
        if (last - first + 1) * (mask.numel() // size) == len(positions):
            span = f"{first}-{last}" if last > first else str(first)
            if dim == 1:
                return f"channels {span}" if last > first else f"channel {span}"
            return f"{span} of dim {dim}"
    return None
