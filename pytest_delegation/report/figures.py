"""Figures and their changes as text, the same in every format."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..records.figures import UNITS
from ..records.result import Change, Result, VersionChange

LABELS = {
    "delegates": "Delegates",
    "cpu_ops": "CPU ops",
    "cycles": "Cycles",
    "ram_bytes": "RAM",
    "pte_bytes": ".pte",
    "scratch_bytes": "NPU scratch",
    "sram_bytes": "NPU SRAM",
    "dram_bytes": "NPU DRAM",
    "flash_bytes": "NPU flash",
    "sqnr_db": "SQNR",
    "agreement": "Agreement",
    "metric": "Metric",
}
_LAYER_LABELS = {"cycles": "cycles", "sram_bytes": "SRAM in use", "weight_bytes": "weights"}


@dataclass(frozen=True)
class Cell:
    value: str = ""
    # Against the baseline.
    change: str = ""
    is_worse: bool = False
    is_better: bool = False


def cell_of(figure: str, measured: Mapping[str, float], result: Result) -> Cell:
    if figure not in measured:
        return Cell()
    value, against = shown(figure, measured[figure]), result.baseline
    if against is None or not against.has_entry or figure in against.uncompared:
        return Cell(value)
    change = next((delta(each) for each in result.changes if each.figure == figure), "same")
    return Cell(value, change, figure in against.worse, figure in against.better)


def shown(figure: str, value: float) -> str:
    return {
        "decibels": f"{value:.1f} dB",
        "share": f"{100 * value:.3g} %",
        "score": f"{value:.4g}",
    }.get(UNITS[figure], f"{value:,.0f}")


def delta(change: Change) -> str:
    step = change.after - change.before
    if UNITS[change.figure] in ("cycles", "bytes") and change.before:
        percent = 100 * step / change.before
        return f"{percent:+,.0f} %" if abs(percent) >= 10 else f"{percent:+.2g} %"
    sign = "+" if step > 0 else ""
    return sign + shown(change.figure, step).replace("%", "pt")


def change_cells(change: Change) -> list[str]:
    figure = change.figure
    return [
        LABELS[figure],
        shown(figure, change.before),
        shown(figure, change.after),
        delta(change),
    ]


def change_lines(changes: Sequence[Change]) -> list[str]:
    rows = [change_cells(change) for change in changes]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        f"{label:<{widths[0]}}  {before:>{widths[1]}} -> {after:>{widths[2]}}  {step:>{widths[3]}}"
        for label, before, after, step in rows
    ]


def layer_growth(changes: Iterable[Change]) -> str:
    return "; ".join(f"{_LAYER_LABELS[c.figure]} {c.before:,} -> {c.after:,}" for c in changes)


def version_changes(changes: Iterable[VersionChange]) -> str:
    return ", ".join(f"{c.package} {c.before} -> {c.after}" for c in changes)
