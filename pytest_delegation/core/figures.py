"""The table of figures. Budgets, the baseline and every report take theirs from `Figures`.

A figure holds no path or line number, so it stays the same while the program does.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal

from .findings import LayerCost, op_family
from .result import Change, Result
from .wording import of_method

Unit = Literal["count", "bytes", "cycles", "milliseconds", "decibels", "share", "score"]
# Further digits differ from one CPU to the next.
_SIGNIFICANT_DIGITS = 4


@dataclass(frozen=True)
class LayerFigures:
    cycles: int = 0
    sram_bytes: int = 0
    weight_bytes: int = 0


@dataclass(frozen=True)
class Figure:
    label: str
    unit: Unit
    _: KW_ONLY
    more_is_better: bool = False
    # The key that limits it, and that key's help. A budget without help is set by the board.
    budget: str | None = None
    budget_help: str | None = None
    # The figure comes from the compiler, so a target that gives no estimates lacks it.
    is_estimated: bool = False
    # The fields of `LayerFigures` that say which layers made it grow.
    made_of: tuple[str, ...] = ()
    # The figure has a column in the reports' table of tests, and in the command's of targets.
    by_test: bool = False
    by_target: bool = False

    @property
    def heading(self) -> str:
        """The other units are a part of the label or of the value."""
        return f"{self.label}, bytes" if self.unit == "bytes" else self.label


def _figure(label: str, unit: Unit, **facts: Any) -> Any:
    return field(default=None, metadata={"figure": Figure(label, unit, **facts)})


@dataclass(frozen=True, kw_only=True)
class Figures:
    """The figures of one case. The fields are the baseline file's keys; None is "not measured"."""

    status: str
    delegates: int | None = _figure(
        "Delegates",
        "count",
        budget="max_delegates",
        budget_help="most parts that run on the target",
    )
    # How many there are of each `op_family`.
    cpu_ops: dict[str, int] = field(
        default_factory=dict, metadata={"figure": Figure("CPU ops", "count")}
    )
    cycles: int | None = _figure(
        "Cycles",
        "cycles",
        budget="max_cycles",
        budget_help="most NPU cycles, as Vela estimates them",
        is_estimated=True,
        made_of=("cycles",),
        by_test=True,
        by_target=True,
    )
    ram_bytes: int | None = _figure(
        "RAM",
        "bytes",
        budget="max_ram",
        budget_help="most writable memory, all told",
        made_of=("sram_bytes", "weight_bytes"),
        by_test=True,
        by_target=True,
    )
    pte_bytes: int | None = _figure(
        ".pte",
        "bytes",
        budget="max_pte",
        budget_help="largest .pte file",
        made_of=("weight_bytes",),
        by_test=True,
        by_target=True,
    )
    scratch_bytes: int | None = _figure(
        "NPU scratch", "bytes", budget="max_scratch_size", made_of=("sram_bytes",)
    )
    sram_bytes: int | None = _figure(
        "NPU SRAM",
        "bytes",
        budget="max_sram",
        budget_help="most SRAM for the NPU",
        is_estimated=True,
        made_of=("sram_bytes", "weight_bytes"),
        by_target=True,
    )
    dram_bytes: int | None = _figure(
        "NPU DRAM", "bytes", is_estimated=True, made_of=("sram_bytes",), by_target=True
    )
    flash_bytes: int | None = _figure(
        "NPU flash",
        "bytes",
        budget="max_flash",
        budget_help="most flash for the NPU's weights",
        is_estimated=True,
        made_of=("weight_bytes",),
        by_target=True,
    )
    sqnr_db: float | None = _figure("SQNR", "decibels", more_is_better=True, by_test=True)
    agreement: float | None = _figure("Agreement", "share", more_is_better=True, by_test=True)
    metric: float | None = _figure("Metric", "score", more_is_better=True, by_test=True)
    # These say how much data `agreement` and `sqnr_db` were measured on.
    samples: int | None = None
    sqnr_values: int | None = None
    # Only a program with several methods has this. `cycles` is their sum.
    method_cycles: dict[str, int] | None = None
    layers: dict[str, LayerFigures] = field(default_factory=dict)

    @property
    def measured(self) -> dict[str, int | float]:
        """Each figure that it has, as one number, in the order of the table."""
        cpu_ops = None if self.delegates is None else sum(self.cpu_ops.values())
        values = {**vars(self), "cpu_ops": cpu_ops}
        return {key: values[key] for key in FIGURES if values.get(key) is not None}


FIGURES: dict[str, Figure] = {f.name: f.metadata["figure"] for f in fields(Figures) if f.metadata}
# A baseline does not hold this one, since it follows from the cycles.
FIGURES["milliseconds"] = Figure(
    "NPU ms",
    "milliseconds",
    budget="max_ms",
    budget_help="most milliseconds on the NPU, as Vela estimates them",
    is_estimated=True,
    made_of=("cycles",),
    by_target=True,
)
# Nor these, which only a run in firmware has. They are fields of `FirmwareRun`.
FIRMWARE_FIGURES = {
    "npu_cycles": Figure("FVP cycles", "cycles", by_test=True, by_target=True),
    "cpu_instructions": Figure("CPU instructions", "count", by_test=True, by_target=True),
    "method_pool_bytes": Figure("Method pool", "bytes"),
    "temp_pool_bytes": Figure("Temp pool", "bytes"),
}
# The tables show them right after the NPU's estimated cycles.
FIGURES = (
    {key: FIGURES[key] for key in ("delegates", "cpu_ops", "cycles")} | FIRMWARE_FIGURES | FIGURES
)
NOT_IN_A_BASELINE = ("milliseconds", *FIRMWARE_FIGURES)
MILLISECONDS_NOTE = "The time is Vela's estimate for the NPU alone, without the CPU's share."
# By a budget's name, the key of the figure that it limits.
BUDGET_FIGURES = {figure.budget: key for key, figure in FIGURES.items() if figure.budget}
# The same for the limits on accuracy.
LIMIT_FIGURES = {
    "min_sqnr": "sqnr_db",
    "min_agreement": "agreement",
    "max_metric_drop": "metric",
    "min_metric": "metric",
}


@dataclass(frozen=True)
class Recorded:
    """The figures of one case, as a baseline or a report holds them."""

    figures: Figures
    # The versions of the tools that gave them, by package.
    versions: Mapping[str, str]


def figures_of(result: Result) -> Figures:
    estimates, memory, accuracy = result.estimates, result.memory, result.accuracy
    worst = accuracy.judged_output if accuracy else None
    return Figures(
        status=str(result.own_status),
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
        method_cycles={m.name: m.cycles for m in result.methods if m.cycles} or None,
        layers=_by_name(result.layers),
    )


def all_figures(result: Result) -> dict[str, int | float]:
    """Each figure of `FIGURES` that the result has."""
    figures = figures_of(result).measured
    if result.estimates and result.estimates.milliseconds is not None:
        figures["milliseconds"] = result.estimates.milliseconds
    measured = {key: getattr(result.firmware, key, None) for key in FIRMWARE_FIGURES}
    return figures | {key: value for key, value in measured.items() if value is not None}


def missed_limits(result: Result) -> dict[str, str]:
    """By a figure's key, the limit or the budget that it misses."""
    limits = {LIMIT_FIGURES[each.name]: each.name for each in result.shortfalls}
    return limits | {BUDGET_FIGURES[each.name]: each.name for each in result.budgets if each.excess}


def layer_name(layer: LayerCost) -> str:
    """A layer's key in the baseline file."""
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


def shown(key: str, value: float) -> str:
    """A figure as every report writes it."""
    formats = {
        "decibels": f"{value:.1f} dB",
        "share": f"{100 * value:.3g} %",
        "score": f"{value:.4g}",
        "milliseconds": f"{float(f'{value:.4g}'):,g}",
    }
    return formats.get(FIGURES[key].unit, f"{value:,.0f}")


def label_of(change: Change) -> str:
    return of_method(FIGURES[change.figure].label, change.method)


def figure_named(key: str) -> Figure:
    """`key` is that of a `Change`."""
    return FIGURES[key.partition(" ")[0]]


def delta(change: Change) -> str:
    step = change.after - change.before
    if FIGURES[change.figure].unit in ("cycles", "bytes") and change.before:
        percent = 100 * step / change.before
        return f"{percent:+,.0f} %" if abs(percent) >= 10 else f"{percent:+.2g} %"
    sign = "+" if step > 0 else ""
    return sign + shown(change.figure, step).replace("%", "pt")
