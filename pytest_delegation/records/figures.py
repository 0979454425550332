"""The figures of a case that are worth comparing from one run to another.

They hold no path or line number, so that they stay the same while the program does.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from .policy import op_family
from .result import LayerCost, Result

Unit = Literal["count", "cycles", "bytes", "decibels", "share", "score"]
UNITS: dict[str, Unit] = {
    "delegates": "count",
    "cpu_ops": "count",
    "cycles": "cycles",
    "ram_bytes": "bytes",
    "pte_bytes": "bytes",
    "scratch_bytes": "bytes",
    "sram_bytes": "bytes",
    "dram_bytes": "bytes",
    "flash_bytes": "bytes",
    "sqnr_db": "decibels",
    "agreement": "share",
    "metric": "score",
}
# Of these, more is better.
ACCURACY_FIGURES = ("sqnr_db", "agreement", "metric")
# Further digits differ from one CPU to the next.
_SIGNIFICANT_DIGITS = 4


@dataclass(frozen=True)
class LayerFigures:
    cycles: int = 0
    sram_bytes: int = 0
    weight_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class Figures:
    """The field names are the baseline file's keys. None stands for what was not measured."""

    status: str
    delegates: int | None = None
    # How many of each `op_family`.
    cpu_ops: dict[str, int] = field(default_factory=dict)
    cycles: int | None = None
    ram_bytes: int | None = None
    pte_bytes: int | None = None
    scratch_bytes: int | None = None
    sram_bytes: int | None = None
    dram_bytes: int | None = None
    flash_bytes: int | None = None
    sqnr_db: float | None = None
    agreement: float | None = None
    metric: float | None = None
    # What `agreement` and `sqnr_db` were measured on.
    samples: int | None = None
    sqnr_values: int | None = None
    layers: dict[str, LayerFigures] = field(default_factory=dict)

    @property
    def measured(self) -> dict[str, int | float]:
        """In the order of `UNITS`."""
        cpu_ops = None if self.delegates is None else sum(self.cpu_ops.values())
        values = {**vars(self), "cpu_ops": cpu_ops}
        return {name: values[name] for name in UNITS if values[name] is not None}


@dataclass(frozen=True)
class Recorded:
    figures: Figures
    # Of the tools that gave them, by package.
    versions: Mapping[str, str]


def figures_of(result: Result) -> Figures:
    estimates, memory, accuracy = result.estimates, result.memory, result.accuracy
    judged = [output for output in accuracy.outputs if not output.proves_little] if accuracy else []
    worst = min(judged, key=lambda output: output.sqnr_db, default=None)
    return Figures(
        status=own_status(result),
        delegates=result.delegates,
        cpu_ops=dict(sorted(Counter(op_family(op.op) for op in result.cpu_ops).items())),
        cycles=estimates.cycles if estimates else None,
        ram_bytes=memory.ram_bytes if memory else None,
        pte_bytes=memory.pte_bytes if memory else None,
        scratch_bytes=memory.scratch_bytes if memory else None,
        sram_bytes=estimates.sram_bytes if estimates else None,
        dram_bytes=estimates.dram_bytes if estimates else None,
        flash_bytes=estimates.flash_bytes if estimates else None,
        sqnr_db=worst.sqnr_db if worst else None,
        agreement=_rounded(accuracy.agreement) if accuracy else None,
        metric=_rounded(accuracy.metric_quantized) if accuracy else None,
        samples=accuracy.samples if accuracy else None,
        sqnr_values=worst.values if worst else None,
        layers=_by_name(result.layers),
    )


def own_status(result: Result) -> str:
    """The status that it would have without a baseline."""
    return "delegated" if result.status == "regressed" or lacks_entry(result) else result.status


def lacks_entry(result: Result) -> bool:
    """It fails for no other reason than that the baseline does not know it."""
    return result.status == "error" and result.baseline is not None


def layer_name(layer: LayerCost) -> str:
    return f"{layer.op} in {layer.module}" if layer.module else layer.op


def _by_name(layers: Iterable[LayerCost]) -> dict[str, LayerFigures]:
    merged: dict[str, LayerFigures] = {}
    for layer in layers:
        so_far = merged.get(layer_name(layer), LayerFigures())
        merged[layer_name(layer)] = LayerFigures(
            cycles=so_far.cycles + layer.cycles,
            sram_bytes=max(so_far.sram_bytes, layer.sram_bytes),
            weight_bytes=so_far.weight_bytes + layer.weight_bytes,
        )
    return dict(sorted(merged.items()))


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
