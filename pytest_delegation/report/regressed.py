"""The paragraphs of a failure that say what is worse than the baseline, and which layers grew."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from ..records.figures import ACCURACY_FIGURES, layer_name
from ..records.result import LayerChange, LayerCost, Result
from .degraded import worst_layers
from .figures import change_lines, layer_growth, version_changes
from .wording import indented


def regression(result: Result) -> Iterator[list[str]]:
    against = result.baseline
    if against is None or not against.worse:
        return
    worse = [change for change in result.changes if change.figure in against.worse]
    yield [
        f"Worse than the baseline (max_regression: {against.max_regression:g} %):",
        *indented(change_lines(worse)),
    ]
    if "cpu_ops" in against.worse and result.status == "regressed":
        yield ["On the CPU now:", *indented(dict.fromkeys(op.title for op in result.cpu_ops))]
    if against.grown_layers:
        yield ["The layers that grew the most:", *_layers(against.grown_layers, result.layers)]
    lost_accuracy = any(name in ACCURACY_FIGURES for name in against.worse)
    if lost_accuracy and result.accuracy and not result.shortfalls:
        yield worst_layers(result.accuracy)
    if against.changed_versions:
        yield [f"The tools have changed since: {version_changes(against.changed_versions)}."]
    if result.status == "regressed":
        yield ["If this is intended, record it, and commit the file:", f"    {against.command}"]


def _layers(changes: Sequence[LayerChange], layers: Sequence[LayerCost]) -> Iterator[str]:
    for name, growth in groupby(changes, lambda change: change.layer):
        layer = max((each for each in layers if layer_name(each) == name), key=lambda e: e.cycles)
        yield layer.title
        yield from indented([layer.source_line, layer_growth(growth)])
