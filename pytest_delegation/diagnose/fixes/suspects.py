"""The ops of the exported graph that a failure points to."""

from collections.abc import Sequence
from pathlib import Path

from ...graphs.exported import short_name, upstream
from ...graphs.sources import called_function, place_of
from ...records.faults import faults_to_mend, target_has_delegates, unwanted_ops, wrong_layer
from ...records.result import CpuOp, DeviceFault, Divergence, Place, Result
from ..ops import Op
from ..rewrites.constants import is_finished_grid


def faults_of(result: Result) -> list[Place]:
    """Those that another way to write an op can mend."""
    at_ops = (fault for fault in faults_to_mend(result) if fault.kind in ("layout", "kernel"))
    return [*unwanted_ops(result), *at_ops, *filter(None, [wrong_layer(result)])]


def layout_faults(result: Result) -> list[Place]:
    """A copy brings no op into a delegate, but can get it one of CMSIS-NN's kernels."""
    faults = faults_to_mend(result) if target_has_delegates(result) else result.device_faults
    return [fault for fault in faults if fault.kind == "layout"]


def suspects_of(faults: Sequence[Place], ops: Sequence[Op], root: Path) -> list[Op]:
    """In the order of the graph."""
    places = {op: place_of(op.result, root) for op in ops}
    found = set()
    for fault in faults:
        nearby = [op for op in ops if not fault.where or places[op].layer_key == fault.layer_key]
        named = [op for op in nearby if _names(op) & _names_of_fault(fault)]
        found |= {*named} if named or not fault.where else {*nearby}
        if isinstance(fault, Divergence):
            # An activation is compared only after the op that it is fused with.
            found |= {op for op in ops if any(_feeds(op, each) for each in named)}
    grids = (op for op in ops if is_finished_grid(op.result))
    found |= {grid for grid in grids if any(_shares_in(grid, op) for op in found)}
    return [op for op in ops if op in found]


def is_relu(op: Op) -> bool:
    return op.name in ("relu", "relu6", "hardtanh")


def is_dragged_along(op: Op, others: Sequence[Op]) -> bool:
    """A ReLU is fused with the op before it, and so goes to the CPU with that."""
    return is_relu(op) and any(_feeds(other, op) for other in others)


def _names(op: Op) -> set[str]:
    # Attention can leave its softmax on the CPU with no trace of where it came from.
    inner = ["safe_softmax"] * (op.name == "scaled_dot_product_attention")
    return {called_function(op.result), *map(short_name, op.calls), *inner}


def _names_of_fault(fault: Place) -> set[str | None]:
    origin = fault.decomposed_from if isinstance(fault, CpuOp | DeviceFault) else None
    return {origin, [*fault.op.split("."), ""][1].rstrip("_").removesuffix("_copy")}


def _feeds(op: Op, other: Op) -> bool:
    return any(user in other.nodes for node in op.nodes for user in node.users)


def _shares_in(grid: Op, op: Op) -> bool:
    return op.result in upstream(grid.result) or _feeds(grid, op)
