"""What has changed between two sets of figures, and which changes count."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from ..records.figures import ACCURACY_FIGURES, UNITS, Figures, LayerFigures
from ..records.result import Change, LayerChange, VersionChange

# A percentage of few decibels would be less than their rounding.
_LEAST_BASE_DB = 20.0
# On another CPU an activation can round the other way, which redraws the noise of a deep network.
# Over the root of the number of values, this covers what benchmarks/sqnr_drift.py finds.
_CHANCE_DB = 30.0
_MOST_CHANCE_DB = 15.0
# So that a change that equals its limit does not come out a hair above it.
_DECIMALS = 9
_MOST_LAYERS = 3
# The figures of a layer that each figure of the program is made of.
_MADE_OF = {
    "cycles": ("cycles",),
    "ram_bytes": ("sram_bytes", "weight_bytes"),
    "sram_bytes": ("sram_bytes", "weight_bytes"),
    "scratch_bytes": ("sram_bytes",),
    "dram_bytes": ("sram_bytes",),
    "pte_bytes": ("weight_bytes",),
    "flash_bytes": ("weight_bytes",),
}


def changes_between(before: Figures, after: Figures) -> tuple[Change, ...]:
    """Of the figures that both have."""
    old, new = before.measured, after.measured
    return tuple(
        Change(figure=name, before=old[name], after=new[name])
        for name in old
        if name in new and new[name] != old[name]
    )


def uncompared(before: Figures, after: Figures) -> tuple[str, ...]:
    """The figures that only one of them has."""
    return tuple(sorted(before.measured.keys() ^ after.measured.keys()))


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
        tuple(change.figure for change in moved if _loss(change) > 0),
        tuple(change.figure for change in moved if _loss(change) < 0),
    )


def _loss(change: Change) -> float:
    higher_is_better = change.figure in ACCURACY_FIGURES
    return change.before - change.after if higher_is_better else change.after - change.before


def _allowed(change: Change, share: float) -> float:
    unit = UNITS[change.figure]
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
    parts = dict.fromkeys(part for name in worse for part in _MADE_OF.get(name, ()))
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
    """Without the build, as in `2.13.0+cpu`, which differs from one machine to the next."""
    return {name: version.partition("+")[0] for name, version in versions.items()}
