"""Find the TOSA operator at which a delegate's commands go wrong. This runs in the child.

Vela's debug database says which operator each command was made for. The commands of one operator
write its result, or that of a later one that Vela has fused into it, in any order and among
values of their own. So the test is whether they wrote each value of such a result often enough.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...execute.npu.interpreter import NpuProgram, Outcome, run
from ...execute.npu.memory import Array
from .tosa import Operator, TosaGraph, values_of

_FUSED = ("RESCALE", "CLAMP", "TABLE", "CAST", "RESHAPE", "TRANSPOSE", "REVERSE", "IDENTITY")
# Vela often leaves an operator that only moves values to the commands of its neighbours.
MOVING = ("RESHAPE", "TRANSPOSE", "REVERSE", "IDENTITY", "SLICE", "CONCAT", "PAD", "TILE")
_COMPARED_TYPES = ("INT8", "INT16", "INT32")


def first_wrong_operator(
    program: NpuProgram,
    state: bytes,
    flatbuffer: bytes,
    operator_up_to: Mapping[int, int | None],
    inputs: list[Any],
) -> int | None:
    """The operator's position, or None. `operator_up_to` goes by each one's last command."""
    graph = TosaGraph(flatbuffer)
    if graph.has_control_flow:
        return None
    outcome = run(program, [each.tobytes() for each in inputs], state, keeps_results=True)
    ends = sorted(operator_up_to)

    def operator_at(offset: int) -> int | None:
        found = bisect_left(ends, offset)
        return operator_up_to[ends[found]] if found < len(ends) else None

    if outcome.symptom == "indexed_row":
        # The database has no copies by DMA. The second input of these operators is their indices.
        indexed = (op for op in graph.operators if op.name in ("GATHER", "SCATTER"))
        return next((op.position for op in indexed if graph.shape_of(op.inputs[1])[-1] == 1), None)
    at_fault = None if outcome.fault_at is None else operator_at(outcome.fault_at)
    if outcome.fault_at is not None and not outcome.outputs:
        return at_fault
    written: dict[int | None, list[Array]] = {}
    for offset, result in outcome.results:
        written.setdefault(operator_at(offset), []).append(result)
    computed = [name for op in graph.operators if op.inputs for name in op.outputs]
    wanted = [name for name in computed if graph.type_of(name) in _COMPARED_TYPES]
    values = values_of(flatbuffer, graph, inputs, wanted)
    for op in graph.operators:
        if op.position in written and _is_wrong(op, written[op.position], graph, values):
            return op.position
    mover = _mover_of_wrong_output(outcome, graph, values)
    # A rule of the hardware goes last, since it is often broken only by a wrong operator before it.
    return at_fault if mover is None else mover


def _is_wrong(
    op: Operator, written: Sequence[Array], graph: TosaGraph, values: Mapping[bytes, Array]
) -> bool:
    fused = [op, *(each for each in graph.after(op, through=_FUSED) if each.name in _FUSED)]
    results = [values[name] for each in fused for name in each.outputs if name in values]
    alike = [each for each in results if each.dtype == written[-1].dtype]
    if not alike:
        return False
    found = np.concatenate([each.ravel() for each in written])
    if op.name in MOVING:
        # A mover's own commands may write only a part, and some of that twice.
        return not np.isin(found, np.concatenate([each.ravel() for each in results])).all()
    return not any(_holds(found, result) for result in alike)


def _holds(whole: Array, part: Array) -> bool:
    """Whether each value occurs in `whole` as often as in `part`, or more."""
    numbers, counts = np.unique(part, return_counts=True)
    ordered = np.sort(whole, axis=None)
    found = np.searchsorted(ordered, numbers, "right") - np.searchsorted(ordered, numbers, "left")
    return bool((found >= counts).all())


def _mover_of_wrong_output(
    outcome: Outcome, graph: TosaGraph, values: Mapping[bytes, Array]
) -> int | None:
    """Where all values were computed, they can still have been put in the wrong places."""
    for name, output in zip(graph.outputs, outcome.outputs, strict=False):
        maker = graph.maker_of(name)
        while maker and maker.name == "RESHAPE":
            maker = graph.maker_of(maker.inputs[0])
        if output != values[name].tobytes() and maker and maker.name in (*MOVING, "SELECT"):
            return maker.position
    return None
