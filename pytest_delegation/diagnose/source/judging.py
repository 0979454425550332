"""Read a trial's result: which ops are at fault, and whether it is nearer to a pass."""

from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from ...core.faults import Status
from ...core.findings import CpuOp, DeviceFault, Divergence, Place, Stage
from ...core.result import Result
from ...execute.graphs.exported import short_name, upstream
from ...execute.graphs.sources import called_function, place_of, site_of
from ..ops import Op
from ..rewrites.constants import is_finished_grid
from .edits import Edit
from .splice import REWRITTEN

_STAGES = get_args(Stage)


def cost(result: Result) -> tuple[object, ...]:
    """Cycles count only among results that are as near to a pass. They leave out CPU ops."""
    nearness = distance(result), result.is_broken, not result.passed, len(result.cpu_ops)
    cycles = result.estimates.cycles if result.estimates else 0
    return *nearness, cycles, result.memory.ram_bytes if result.memory else 0


def distance(result: Result) -> tuple[int, int, int]:
    """How far a result is from a pass: stages not reached, ops on the CPU, and other faults."""
    stages_left = len(_STAGES) - _STAGES.index(result.error.stage) if result.error else 0
    return stages_left, len(result.unwanted_ops), len(result.faults_to_mend)


def edits_at_fault(edits: Sequence[Edit], outcome: Result) -> list[Edit]:
    """Those of a trial's edits whose own code has a fault."""
    sources = {fault.source for fault in places_at_fault(outcome)}
    numbered = enumerate(edits, start=1)
    return [edit for number, edit in numbered if f"{REWRITTEN}:{number}" in sources]


def is_progress(before: Result, after: Result) -> bool:
    if any(str(fault.source).startswith(f"{REWRITTEN}:") for fault in places_at_fault(after)):
        return False
    if distance(after) != distance(before):
        return distance(after) < distance(before)
    # Only the first error or wrong layer is known, so mending it can bring another to light.
    if before.error:
        return not after.fails_like(before)
    if before.status == Status.MISMATCH and after.status != Status.MISMATCH:
        return True
    first, then = (each.wrong_layer or each.compiler_fault for each in (before, after))
    return first is not None and (then is None or then.title != first.title)


def places_at_fault(result: Result) -> list[Place]:
    """The faults that another way to write an op can mend."""
    at_ops = (fault for fault in result.faults_to_mend if fault.kind in ("layout", "kernel"))
    return [
        *result.unwanted_ops,
        *at_ops,
        *filter(None, [result.wrong_layer, result.compiler_fault]),
    ]


def layout_faults(result: Result) -> list[Place]:
    """A copy brings no op into a delegate, but can get it one of CMSIS-NN's kernels."""
    faults = result.faults_to_mend if result.target_has_delegates else result.device_faults
    return [fault for fault in faults if fault.kind == "layout"]


def suspects_in(result: Result, ops: Sequence[Op], root: Path) -> list[Op]:
    """The ops that a result points to. An error has a source line, or the part that was shrunk."""
    faults = places_at_fault(result) or (result.shrunk.places if result.shrunk else ())
    if not faults and result.error and result.error.source:
        at_the_line = [op for op in ops if site_of(op.result, root).source == result.error.source]
        faults = [place_of(op.result, root) for op in at_the_line]
    return suspects_of(faults, ops, root)


def suspects_of(faults: Sequence[Place], ops: Sequence[Op], root: Path) -> list[Op]:
    """The ops of the exported graph that the faults point to, in the order of the graph."""
    places = {op: place_of(op.result, root) for op in ops}
    found = set()
    for fault in faults:
        nearby = [op for op in ops if not fault.where or places[op].layer_key == fault.layer_key]
        nearby = nearby or [op for op in ops if _is_inside_a_wrapper(fault, places[op])]
        named = [op for op in nearby if _names(op) & _names_of_fault(fault)]
        found |= {*named} if named or not fault.where else {*nearby}
        if isinstance(fault, Divergence):
            # An activation is compared only after the op that it is fused with.
            found |= {op for op in ops if any(_feeds(op, each) for each in named)}
    grids = (op for op in ops if is_finished_grid(op.result))
    found |= {grid for grid in grids if any(_shares_in(grid, op) for op in found)}
    return [op for op in ops if op in found]


def _is_inside_a_wrapper(fault: Place, place: Place) -> bool:
    """A `lower` function wraps the model to export a method, which lengthens each module's path."""
    is_the_module = not place.module or f".{fault.module}".endswith(f".{place.module}")
    return fault.source in (None, place.source) and is_the_module


def is_relu(op: Op) -> bool:
    return op.name in ("relu", "relu6", "hardtanh")


def is_dragged_along(op: Op, others: Sequence[Op]) -> bool:
    """A ReLU goes to the CPU with the op before it, and a grid's steps go away with the grid."""
    grids = (other.result for other in others if is_finished_grid(other.result))
    if op.result in upstream(*grids):
        return True
    return is_relu(op) and any(_feeds(other, op) for other in others)


def _names(op: Op) -> set[str]:
    # Attention can leave its softmax on the CPU with no trace of where it came from.
    inner = ["safe_softmax"] if op.name == "scaled_dot_product_attention" else []
    return {called_function(op.result), *map(short_name, op.calls), *inner}


def _names_of_fault(fault: Place) -> set[str | None]:
    origin = fault.decomposed_from if isinstance(fault, CpuOp | DeviceFault) else None
    return {origin, fault.op, [*fault.op.split("."), ""][1].rstrip("_").removesuffix("_copy")}


def _feeds(op: Op, other: Op) -> bool:
    return any(user in other.nodes for node in op.nodes for user in node.users)


def _shares_in(grid: Op, op: Op) -> bool:
    return op.result in upstream(grid.result) or _feeds(grid, op)
