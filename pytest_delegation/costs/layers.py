"""Add up what the device's operations cost, by the module and source line that they came from."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..backends.target import OpCost
from ..findings import LayerCost, Place
from ..graphs.sources import called_function, place_of


def layer_costs(costs: Sequence[OpCost], root: Path) -> tuple[LayerCost, ...]:
    groups: dict[object, list[tuple[Place, OpCost]]] = {}
    for cost in costs:
        place = _place(cost, root)
        groups.setdefault(place.layer_key, []).append((place, cost))
    return tuple(
        LayerCost(
            **vars(max(group, key=lambda pair: pair[1].cycles)[0]),
            cycles=sum(cost.cycles for _, cost in group),
            sram_bytes=max(cost.sram_bytes for _, cost in group),
            weight_bytes=sum(cost.weight_bytes for _, cost in group),
        )
        for group in groups.values()
    )


def _place(cost: OpCost, root: Path) -> Place:
    """What the backend adds of its own, such as a transpose, goes by the device's name for it."""
    if cost.node is None:
        return Place(op=cost.name)
    place, function = place_of(cost.node, root), called_function(cost.node)
    if not (place.module or place.source):
        return Place(op=cost.name)
    return replace(place, op=function if function and "quantize" not in function else cost.name)
