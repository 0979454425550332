"""Other ways to count an output, for losses that its plain SQNR hides."""

from collections.abc import Iterator

from torch import Tensor

from ...graphs.sizes import traced_size
from ...records.policy import DEFAULT_MIN_SQNR, POOR_SQNR
from .tally import Tally

# Fewer values than this are as likely to be coordinates as scores or features.
_LEAST_WIDTH = 8
# What is counted must have this share of the output's energy, or it may rightly be lost.
_CLEAR_SHARE = 1 / 64
_HIDDEN_DB = 3.0


def second_looks(whole: Tally, value: Tensor) -> Iterator[Tally]:
    if value.ndim in (2, 3) and traced_size(value.shape[-1]) >= _LEAST_WIDTH:
        yield _Centred(whole, "around its mean") if value.ndim == 2 else _ByRow(whole, "most rows")


class _SecondLook(Tally):
    def __init__(self, whole: Tally, name: str) -> None:
        super().__init__(whole.output, name, None)
        self._whole = whole

    @property
    def is_telling(self) -> bool:
        return (
            super().is_telling
            and self.typical_power >= self._whole.typical_power * _CLEAR_SHARE
            and self._finds_more(self.median()[0], self._whole.median()[0])
        )

    @staticmethod
    def _finds_more(own: float, whole: float) -> bool:
        return own < DEFAULT_MIN_SQNR <= whole or own < min(POOR_SQNR, whole - _HIDDEN_DB)


class _Centred(_SecondLook):
    """An offset that all scores share picks no class, but counts as signal."""

    def select(self, output: Tensor) -> Tensor:
        return output - output.mean(1, keepdim=True)

    def add(self, sample: int, exact: Tensor, rounded: Tensor, batch: int, real_rows: int) -> None:
        super().add(sample, self.select(exact), self.select(rounded), batch, real_rows)


class _ByRow(_SecondLook):
    """A few large tokens of a sequence can drown all the others."""

    def add(self, sample: int, exact: Tensor, rounded: Tensor, batch: int, real_rows: int) -> None:
        if exact.numel():
            rows = exact.shape[0] * exact.shape[1]
            real = rows * real_rows // batch
            super().add(sample, exact.flatten(0, 1), rounded.flatten(0, 1), rows, real)
