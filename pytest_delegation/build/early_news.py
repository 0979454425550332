"""Tell what is known long before the verdict: inputs that no NPU takes, and ops on the CPU."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.export import ExportedProgram

from ..core import progress
from ..core.findings import Place, op_family
from ..core.wording import at_most, indented, of_method
from ..execute.graphs.exported import called_op, is_dequantize, is_quantize, schema_of
from ..execute.graphs.sources import place_of
from ..model.model import Model
from ..upstream.export_script import partitions_reported
from .case import Case

_MOST_LINES = 6


def tell_of_inputs(model: Model, case: Case) -> None:
    if case.target.traits.takes_int64:
        return
    for method in model.methods.values():
        for position, leaf in enumerate(method.example.leaves):
            if getattr(leaf, "dtype", None) == torch.int64:
                name = of_method(f"Input {position}", method.label)
                device = case.target.traits.device
                progress.tell(f"{name} is int64, which the {device} does not take. It takes int32.")


@contextmanager
def fallbacks_told(case: Case, root: Path) -> Iterator[None]:
    def tell(tagged: ExportedProgram) -> None:
        progress.require_time()
        left = [
            place_of(node, root)
            for node in tagged.graph.nodes
            if schema_of(node) and "delegation_tag" not in node.meta
            if not (is_quantize(node) or is_dequantize(node))
            if op_family(called_op(node)) not in (case.options.allow or {})
        ]
        if left:
            lines = indented(at_most(_by_op(left), _MOST_LINES))
            progress.tell("\n".join(["The partitioner leaves these ops on the CPU:", *lines]))

    with partitions_reported(tell):
        yield


def _by_op(places: list[Place]) -> list[str]:
    first = {place.op: place for place in reversed(places)}
    counts = Counter(place.op for place in places)
    return [
        f"{op}{f' x{count}' * (count > 1)}  {first[op].where}".rstrip()
        for op, count in counts.items()
    ]
