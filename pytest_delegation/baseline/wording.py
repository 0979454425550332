"""How changes against a baseline are worded, in a failure and in `diff`."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from ..accuracy.wording import worst_layers
from ..figures import delta, figure_named, label_of, layer_name, shown
from ..findings import LayerCost
from ..result import Change, LayerChange, Result, Status, VersionChange
from ..wording import Paragraph, Snippet, Verbatim, indented, verbatim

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
