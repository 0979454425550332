"""Hold a result against its entry in the baseline."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from ...core.faults import Status
from ...core.figures import (
    FIGURES,
    Figures,
    LayerFigures,
    Recorded,
    delta,
    figure_named,
    figures_of,
    label_of,
    layer_name,
    shown,
)
from ...core.findings import LayerCost, StageError
from ...core.options import Options
from ...core.result import AgainstBaseline, Change, LayerChange, Result, VersionChange
from ...core.warning_codes import WarningCode
from ...core.wording import Paragraph, Snippet, Verbatim, indented, of_method, verbatim
from ..paragraphs.accuracy import worst_layers

_UNCOMPARED = (
    "Not compared, because only one of this run and the baseline has it: {}. "
    "If that is intended, run with --delegation-update-baseline."
)


@dataclass(frozen=True, kw_only=True)
class Lookup:
    """What the baseline has for one check."""

    entry: Recorded | None
    # The versions that are installed now.
    versions: Mapping[str, str]
    command: str
    # This run's figures will replace the entry, so they need not match it.
    updating: bool


def hold_against(result: Result, lookup: Lookup, options: Options) -> Result:
    if result.status == Status.ERROR:
        return result
    against = AgainstBaseline(
        has_entry=lookup.entry is not None,
        max_regression=options.max_regression,
        command=lookup.command,
    )
    is_gated = result.passed and not lookup.updating
    if lookup.entry is None:
        result = replace(result, baseline=against)
        return _unrecorded(result, lookup.command) if is_gated else result
    before, after = lookup.entry.figures, figures_of(result)
    changes = changes_between(before, after)
    # Whoever accepts any SQNR has said that it means nothing for this model.
    ignored = {"sqnr_db"} if options.min_sqnr == -math.inf else set()
    judged = [change for change in changes if change.figure not in ignored]
    worse, better = worse_and_better(judged, options.max_regression, before, after)
    against = replace(
        against,
        worse=worse,
        better=better,
        uncompared=uncompared(before, after),
        grown_layers=grown_layers(before, after, worse),
        changed_versions=changed_versions(lookup.entry.versions, lookup.versions),
    )
    result = replace(result, changes=changes, baseline=against)
    if not is_gated:
        return result
    if one_sided := [name for name in against.uncompared if name not in ignored]:
        text = _UNCOMPARED.format(", ".join(one_sided))
        result = result.with_warnings(WarningCode.BASELINE_NOT_COMPARED.saying(text))
    return replace(result, status=Status.REGRESSED) if worse else result


def _unrecorded(result: Result, command: str) -> Result:
    # The error is inconclusive, or an `xfail` would hide that the model has been mended.
    message = f"It passes every other check. Record it, and commit the file:\n    {command}"
    error = StageError(stage="setup", message=message, inconclusive=True)
    return replace(result, status=Status.ERROR, error=error)


# What has changed between two sets of figures, and which changes count.

# A percentage of few decibels would be less than their rounding.
_LEAST_BASE_DB = 20.0
# On another CPU an activation can round the other way, which redraws the noise of a deep network.
# Over the root of the number of values, this covers what benchmarks/sqnr_drift.py finds.
_CHANCE_DB = 30.0
_MOST_CHANCE_DB = 15.0
# Rounding keeps a change that equals its limit from coming out a hair above it.
_DECIMALS = 9
_MOST_LAYERS = 3


def changes_between(before: Figures, after: Figures) -> tuple[Change, ...]:
    """The figures that both have, and that differ."""
    old, new = before.measured, after.measured
    changes = [
        Change(figure=name, before=old[name], after=new[name]) for name in old if name in new
    ]
    changes += [
        Change(figure="cycles", method=name, before=cycles, after=after.method_cycles[name])
        for name, cycles in (before.method_cycles or {}).items()
        if after.method_cycles and name in after.method_cycles
    ]
    return tuple(change for change in changes if change.before != change.after)


def uncompared(before: Figures, after: Figures) -> tuple[str, ...]:
    """The figures that only one of them has."""
    old, new = (
        {*each.measured, *(of_method("cycles", name) for name in each.method_cycles or ())}
        for each in (before, after)
    )
    return tuple(sorted(old ^ new))


def worse_and_better(
    changes: Sequence[Change], max_regression: float, before: Figures, after: Figures
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The figures that have moved by more than they may, in either direction."""
    moved = []
    for change in changes:
        by_chance = (_chance(change.figure, side) for side in (before, after))
        leeway = max(_allowed(change, max_regression / 100), *by_chance)
        if round(abs(_loss(change)) - leeway, _DECIMALS) > 0:
            moved.append(change)
    return (
        tuple(change.key for change in moved if _loss(change) > 0),
        tuple(change.key for change in moved if _loss(change) < 0),
    )


def _loss(change: Change) -> float:
    growth = change.after - change.before
    return -growth if FIGURES[change.figure].more_is_better else growth


def _allowed(change: Change, share: float) -> float:
    unit = FIGURES[change.figure].unit
    if unit == "count":
        return 0
    if unit == "decibels":
        return share * max(change.before, _LEAST_BASE_DB)
    return share if unit == "share" else share * abs(change.before)


def _chance(figure: str, figures: Figures) -> float:
    """How far a figure can move with no change to the model, for lack of data."""
    if figure == "sqnr_db" and figures.sqnr_values:
        return min(_CHANCE_DB / math.sqrt(figures.sqnr_values), _MOST_CHANCE_DB)
    if figure == "agreement" and figures.samples:
        # One near tie can flip. The half allows for the rounding of shares.
        return 1.5 / figures.samples
    return 0


def grown_layers(
    before: Figures, after: Figures, worse: Collection[str]
) -> tuple[LayerChange, ...]:
    """The few that did the most to make those figures worse, with all that grew in them."""
    if not before.layers:
        return ()
    parts = dict.fromkeys(part for name in worse for part in figure_named(name).made_of)
    growth = [change for part in parts for change in _growth(before, after, part)]
    totals = {part: sum(c.after - c.before for c in growth if c.figure == part) for part in parts}
    ranked = sorted(growth, key=lambda c: (c.after - c.before) / totals[c.figure], reverse=True)
    names = list(dict.fromkeys(change.layer for change in ranked))[:_MOST_LAYERS]
    return tuple(change for name in names for change in growth if change.layer == name)


def _growth(before: Figures, after: Figures, part: str) -> Iterator[LayerChange]:
    for name, layer in after.layers.items():
        old, new = getattr(before.layers.get(name, LayerFigures()), part), getattr(layer, part)
        if new > old:
            yield LayerChange(layer=name, figure=part, before=old, after=new)


def changed_versions(
    before: Mapping[str, str], after: Mapping[str, str]
) -> tuple[VersionChange, ...]:
    old, new = releases(before), releases(after)
    return tuple(
        VersionChange(package=name, before=old[name], after=new[name])
        for name in old
        if new.get(name, old[name]) != old[name]
    )


def releases(versions: Mapping[str, str]) -> dict[str, str]:
    """The versions without their builds, such as `+cpu`, which differ between machines."""
    return {name: version.partition("+")[0] for name, version in versions.items()}


# How changes against a baseline are worded, in a failure and in `diff`.


_LAYER_LABELS = {"cycles": "cycles", "sram_bytes": "SRAM in use", "weight_bytes": "weights"}


def regression(result: Result) -> Iterator[Paragraph]:
    against = result.baseline
    if against is None or not against.worse:
        return
    worse = [change for change in result.changes if change.key in against.worse]
    yield [
        f"Worse than the baseline (max_regression: {against.max_regression:g} %):",
        *indented(map(Verbatim, change_lines(worse))),
    ]
    if "cpu_ops" in against.worse and result.status == Status.REGRESSED:
        yield ["On the CPU now:", *indented(dict.fromkeys(op.title for op in result.cpu_ops))]
    if against.grown_layers:
        yield ["The layers that grew the most:", *_layers(against.grown_layers, result.layers)]
    lost_accuracy = any(figure_named(name).more_is_better for name in against.worse)
    if lost_accuracy and result.accuracy and not result.shortfalls:
        yield worst_layers(result.accuracy)
    if against.changed_versions:
        yield [f"The tools have changed since: {version_changes(against.changed_versions)}."]
    if result.status == Status.REGRESSED:
        yield [
            "If this is intended, record it, and commit the file:",
            Snippet(against.command, language="sh"),
        ]


def _layers(changes: Sequence[LayerChange], layers: Sequence[LayerCost]) -> Iterator[str]:
    for name, growth in groupby(changes, lambda change: change.layer):
        layer = max((each for each in layers if layer_name(each) == name), key=lambda e: e.cycles)
        yield layer.title
        yield from indented([verbatim(layer.source_line), layer_growth(growth)])


def change_cells(change: Change) -> list[str]:
    figure = change.figure
    return [
        label_of(change),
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
