"""Name a fault of Vela by the operators around the one that is wrong.

The manual's list of known faults has a row for each name. A pattern alone is no fault, since Vela
compiles most of its instances rightly. It only explains one that has been measured.
"""

from collections.abc import Callable

from ...graphs.sources import frame_of
from ..target import Miscompiled
from .first_wrong import MOVING
from .payload import read_tables
from .tosa_graph import Operator, TosaGraph
from .vela import Compiled

DROPPED_OUTPUT = "an output is dropped if it is a transpose that feeds another transpose"
TABLE_OUTSIDE_RAM = "a table that follows a transpose is loaded past the end of the NPU's RAM"

_REDUCTIONS = ("REDUCE_MAX", "REDUCE_MIN", "REDUCE_SUM", "ARGMAX")
# Vela fuses a rescale into these, and makes a command of its own of any other.
_WITH_A_SCALE = ("ADD", "SUB", "MUL", "ABS", "CONV2D", "DEPTHWISE_CONV2D", "MATMUL", "TABLE")


def _names(operators: list[Operator]) -> set[str]:
    return {each.name for each in operators}


def _reduces_a_slice(graph: TosaGraph, op: Operator) -> bool:
    return op.name in _REDUCTIONS and "SLICE" in _names(graph.before(op, ("RESCALE", "RESHAPE")))


def _reduces_into_a_cat(graph: TosaGraph, op: Operator) -> bool:
    through = ("RESCALE", "RESHAPE") if op.name == "REDUCE_SUM" else ("RESHAPE",)
    return op.name in _REDUCTIONS and bool({"CONCAT", "PAD"} & _names(graph.after(op, through)))


def _pads_a_slice(graph: TosaGraph, op: Operator) -> bool:
    return any(graph.padding_of(op)) and "SLICE" in _names(graph.before(op, ("RESHAPE",)))


def _is_beside_a_reshape(graph: TosaGraph, op: Operator) -> bool:
    """Vela does away with a reshape by giving its input and output one tensor, with one shape."""
    tensors = {*op.inputs, *op.outputs}
    return op.name in ("REDUCE_MIN", "SELECT") and any(
        each.name in ("RESHAPE", "SLICE", "CONCAT") and tensors & {*each.inputs, *each.outputs}
        for each in graph.operators
    )


def _rescales_into_a_cat(graph: TosaGraph, op: Operator) -> bool:
    if op.name != "RESCALE":
        return False
    is_alone = _names(graph.before(op)).isdisjoint(_WITH_A_SCALE)
    return is_alone and bool({"CONCAT", "PAD", "TILE"} & _names(graph.after(op, ("RESHAPE",))))


_IN_COMMANDS: dict[str, Callable[[TosaGraph, Operator], bool]] = {
    "a reduction loses the slice before it": _reduces_a_slice,
    "a reduction loses its place in the cat after it": _reduces_into_a_cat,
    "a convolution or pool of a slice loses its padding": _pads_a_slice,
    "amin or where takes its shape from a reshape beside it": _is_beside_a_reshape,
    "a rescale loses its place in the cat after it": _rescales_into_a_cat,
}


def known_fault_at(graph: TosaGraph, wrong: Operator) -> tuple[Operator, str | None]:
    """The operator to blame, and the fault's name. A misplaced value shows once it is used."""
    moved = graph.before(wrong, through=(*MOVING, "RESCALE"))
    for op in [wrong, *moved]:
        for name, fits in _IN_COMMANDS.items():
            if fits(graph, op):
                return op, name
    return wrong, None


def in_wrong_commands(compiled: Compiled, position: int | None) -> Miscompiled | None:
    if position is None:
        return None
    graph = TosaGraph(compiled.tosa)
    return _in_the_model(compiled, graph, *known_fault_at(graph, graph.operators[position]))


def dropped_output(graph: TosaGraph) -> Operator | None:
    """The transpose that Vela has merged into the next, given that an output is missing."""
    for op in filter(None, map(graph.maker_of, graph.outputs)):
        if op.name == "TRANSPOSE" and "TRANSPOSE" in _names(graph.after(op, ("RESHAPE",))):
            return op
    return None


def table_after_transpose(graph: TosaGraph) -> Operator | None:
    tables = (op for op in graph.operators if op.name == "TABLE")
    return next(
        (op for op in tables if "TRANSPOSE" in _names(graph.before(op, ("RESHAPE",)))), None
    )


def without_running(compiled: Compiled, payload: bytes) -> Miscompiled | None:
    """The two known faults that Vela's own output gives away."""
    graph = TosaGraph(compiled.tosa)
    if len(read_tables(payload)[1]) < len(graph.outputs) and (op := dropped_output(graph)):
        return _in_the_model(compiled, graph, op, DROPPED_OUTPUT)
    is_outside = any("memory 'shram'" in line for line in compiled.printed_errors)
    if is_outside and (op := table_after_transpose(graph)):
        return _in_the_model(compiled, graph, op, TABLE_OUTSIDE_RAM)
    return None


def _in_the_model(
    compiled: Compiled, graph: TosaGraph, op: Operator, known_as: str | None
) -> Miscompiled | None:
    """What the backend has added, such as a transpose, goes by the user's op before it."""
    nearest = [op, *graph.before(op, through=(*MOVING, "RESCALE")), *graph.after(op)]
    nodes = [node for each in nearest if (node := compiled.origins.get(each.position))]
    node = next(filter(frame_of, nodes), nodes[0] if nodes else None)
    return Miscompiled(node, op.name.lower(), known_as) if node else None
