"""Name a fault of Vela by the operators around the one that is wrong.

The manual's list of known faults has a row for each name. A pattern alone is no fault, since Vela
compiles most of its instances rightly. It only explains one that has been measured. The comments
beside the names give each cause, in Vela's `ethosu/regor/`.
"""

import io
import json
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import numpy as np

from ...core.findings import Cause, CompilerFault
from ...execute import npu
from ...execute.npu.errors import Symptom
from ...execute.npu.memory import Array
from ...upstream.messages import cause_in
from .first_wrong import MOVING
from .payload import read_tables
from .tosa import Operator, TosaGraph
from .vela import Compiled, NodeOrigin

# Merging transposes does not ask whether the tensor between them is an output.
DROPPED_OUTPUT = "an output that a transpose also reads is dropped"
# `InsertTransposeCommand` leaves no room for the table. Vela prints an error, and goes on.
TABLE_OUTSIDE_RAM = "a table that follows a transpose is loaded past the end of the NPU's RAM"
_BATCH_SHAPE = "an activation gives the shape of its batch to the op before it"
_LOST_RESCALE = "a rescale loses its place in a slice, cat or pad"
_WIDE_SUM = "a 16-bit sum gets accumulators with which the NPU gives zeros"
_INDEXED_ROW = "a copy of one row by its index lacks its count of rows"
# The other faults are in every supported release.
_ABSENT_FROM = {
    _BATCH_SHAPE: "5.2.0",
    _LOST_RESCALE: "5.1.0",
    _WIDE_SUM: "5.1.0",
    _INDEXED_ROW: "5.1.0",
}

_REDUCTIONS = ("REDUCE_MAX", "REDUCE_MIN", "REDUCE_SUM", "ARGMAX")
_CONVOLUTIONS = ("CONV2D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D")
_JOINING = ("CONCAT", "PAD", "TILE")
# Vela fuses a rescale into these, and makes commands of its own for any other.
_WITH_A_SCALE = (*_CONVOLUTIONS, "ADD", "SUB", "MUL", "ABS", "MATMUL", "TABLE")
_UNARY = ("ABS", "NEGATE", "CLZ", "BITWISE_NOT", "LOGICAL_NOT")
_CHAINED = ("RESCALE", "RESHAPE", "ADD", "SUB", "MUL", "REDUCE_SUM")


@dataclass(frozen=True)
class Suspect:
    graph: TosaGraph
    op: Operator
    is_u85: bool
    # What the interpreter has said of the commands, beyond their wrong outputs.
    symptom: Symptom | None

    def follows(self, names: Collection[str], through: Collection[str] = ("RESHAPE",)) -> bool:
        return any(each.name in names for each in self.graph.before(self.op, through))

    def feeds(self, names: Collection[str], through: Collection[str] = ("RESHAPE",)) -> bool:
        return any(each.name in names for each in self.graph.after(self.op, through))


def _loses_its_sums(at: Suspect) -> bool:
    return at.op.name in _CONVOLUTIONS and at.symptom == "lost_accumulators"


def _is_transposed_into_a_cat(at: Suspect) -> bool:
    through = ("RESCALE", "TRANSPOSE", "TABLE", "CLAMP")
    is_joined = at.feeds(_JOINING, through) and at.feeds(["TRANSPOSE"], through)
    return at.is_u85 and at.op.name in _CONVOLUTIONS and is_joined


def _reshapes_to_reduce(at: Suspect) -> bool:
    through = ("RESCALE", "RESHAPE")
    is_reshaped = at.feeds(["RESHAPE"], through) and at.feeds(_REDUCTIONS, through)
    return at.is_u85 and is_reshaped and at.symptom == "write_outside"


def _reduces_a_slice(at: Suspect) -> bool:
    return at.op.name in _REDUCTIONS and at.follows(["SLICE"], ("RESCALE", "RESHAPE"))


def _reduces_into_a_cat(at: Suspect) -> bool:
    through = ("RESCALE", "RESHAPE") if at.op.name == "REDUCE_SUM" else ("RESHAPE",)
    return at.op.name in _REDUCTIONS and at.feeds(_JOINING, through)


def _pads_a_slice(at: Suspect) -> bool:
    return any(at.graph.padding_of(at.op)) and at.follows(["SLICE"])


def _spreads_a_slice(at: Suspect) -> bool:
    return at.is_u85 and at.op.name == "TRANSPOSE_CONV2D" and at.follows(["SLICE"])


def _is_beside_a_reshape(at: Suspect) -> bool:
    """Vela does away with a reshape by giving its input and output one tensor, with one shape."""
    tensors = {*at.op.inputs, *at.op.outputs}
    return at.op.name == ("SELECT" if at.is_u85 else "REDUCE_MIN") and any(
        each.name in ("RESHAPE", "SLICE", "CONCAT") and tensors & {*each.inputs, *each.outputs}
        for each in at.graph.operators
    )


def _rescales_a_part(at: Suspect) -> bool:
    is_alone = at.op.name == "RESCALE" and not at.follows(_WITH_A_SCALE)
    return not at.is_u85 and is_alone and (at.feeds(_JOINING) or at.follows(("SLICE", *_JOINING)))


def _works_on_a_sliced_batch(at: Suspect) -> bool:
    if at.op.name not in ("ADD", "SUB", "MUL") or not at.follows(["SLICE"], ("RESCALE", "RESHAPE")):
        return False
    return max(at.graph.shape_of(at.op.outputs[0])[:-3], default=1) > 1


def _is_chained_into_a_cat(at: Suspect) -> bool:
    return at.is_u85 and at.op.name in _UNARY and at.feeds(_JOINING, ("RESCALE", "RESHAPE"))


def _is_between_wide_tables(at: Suspect) -> bool:
    near = [*at.graph.before(at.op, _CHAINED), at.op, *at.graph.after(at.op, _CHAINED)]
    tables = [at.graph.type_of(each.inputs[0]) for each in near if each.name == "TABLE"]
    return at.is_u85 and tables.count("INT16") > 1


def _activates_a_batch(at: Suspect) -> bool:
    after = at.graph.after(at.op, through=("RESCALE", "RESHAPE", "TRANSPOSE"))
    shapes = [at.graph.shape_of(op.outputs[0]) for op in after if op.name in ("TABLE", "CLAMP")]
    has_batch = any(max(shape[:-3], default=1) > 1 for shape in shapes)
    return has_batch and version("ethos-u-vela").startswith("5.1.")


def _multiplies_wide_inputs(at: Suspect) -> bool:
    """A quantized product is 32 bits wide too, but its operands were rescaled from 8 or 16."""
    is_wide = at.op.name == "MUL" and at.graph.type_of(at.op.inputs[0]) == "INT32"
    return not at.is_u85 and is_wide and not at.follows(["RESCALE"])


# The first that fits is named, so those with a symptom of their own come first.
_IN_COMMANDS: dict[str, Callable[[Suspect], bool]] = {
    # Vela chooses 48 bits for REDUCE_SUM.
    _WIDE_SUM: lambda at: at.symptom == "wide_reduce_sum",
    # `GenerateDMA` leaves DMA0_SIZE0 as it was.
    _INDEXED_ROW: lambda at: at.symptom == "indexed_row",
    # The last tap is split by channels, and cannot reach the sums of the taps before it.
    "a convolution with a stride over 3 loses its sums": _loses_its_sums,
    # The tensor is allocated in one shape, and written in one that is larger in the brick format.
    "a tensor that is reshaped for a reduction gets too little memory": _reshapes_to_reduce,
    # For the next two, `DecomposeReduce` clears the slices when it reshapes.
    "a reduction loses the slice before it": _reduces_a_slice,
    "a reduction loses its place in the cat after it": _reduces_into_a_cat,
    # The `Decompose` functions put the padding into the offset only if there is no slice.
    # ExecuTorch itself adds a slice where a stride leaves rows unread.
    "a convolution or pool of a slice loses its padding": _pads_a_slice,
    # The decomposition overwrites the slice's offset.
    "a transposed convolution loses the slice before it": _spreads_a_slice,
    # The weights are cut to the depth that the output has after the transpose.
    "a convolution that is transposed into a cat lacks weights": _is_transposed_into_a_cat,
    # `RewriteReduceMin` and `RewriteSelect` take the tensors' shapes, and not the connections'.
    "amin or where takes its shape from a reshape beside it": _is_beside_a_reshape,
    # The activation is fused into an op that was reshaped.
    _BATCH_SHAPE: _activates_a_batch,
    # `RewriteRescale` drops the slice of its input, and overwrites that of its output.
    _LOST_RESCALE: _rescales_a_part,
    # Vela makes a command for each row, and gives all one input address. We have not traced why.
    "an elementwise op reads one row of a sliced batch": _works_on_a_sliced_batch,
    # Where the op is chained, `PackOperations` gives its output the shape of the op before it.
    "an abs loses its place in the cat or pad after it": _is_chained_into_a_cat,
    # The tables are chained, and the NPU has room for one.
    "two 16-bit tables in a row overwrite each other": _is_between_wide_tables,
    "an int32 product that overflows saturates, where PyTorch wraps": _multiplies_wide_inputs,
}


def known_fault_at(wrong: Suspect) -> tuple[Operator, str | None]:
    """The operator to blame, and the fault's name. A misplaced value shows once it is used."""
    for op in [wrong.op, *wrong.graph.before(wrong.op, through=(*MOVING, "RESCALE"))]:
        for name, fits in _IN_COMMANDS.items():
            if fits(replace(wrong, op=op)):
                return op, name
    return wrong.op, None


def in_wrong_commands(
    compiled: Compiled, position: int, symptom: Symptom | None
) -> CompilerFault | None:
    graph, is_u85 = TosaGraph(compiled.tosa), "u85" in compiled.flags["--accelerator-config"]
    suspect = Suspect(graph, graph.operators[position], is_u85, symptom)
    return _in_the_model(compiled, graph, *known_fault_at(suspect))


def dropped_output(graph: TosaGraph) -> Operator | None:
    """The operator whose output is missing. For most sums, Vela adds a transpose itself."""
    for op in filter(None, map(graph.maker_of, graph.outputs)):
        readers = graph.after(op, through=("RESHAPE", "RESCALE"))
        if any(each.name in ("TRANSPOSE", "REDUCE_SUM") for each in readers):
            return op
    return None


def table_after_transpose(graph: TosaGraph) -> Operator | None:
    for op in graph.operators:
        before = graph.before(op, through=("RESHAPE",)) if op.name == "TABLE" else []
        if any(each.name == "TRANSPOSE" for each in before):
            return op
    return None


def without_running(compiled: Compiled, payload: bytes) -> CompilerFault | None:
    """The two known faults that Vela's own output gives away."""
    graph = TosaGraph(compiled.tosa)
    if len(read_tables(payload)[1]) < len(graph.outputs) and (op := dropped_output(graph)):
        return _in_the_model(compiled, graph, op, DROPPED_OUTPUT)
    is_outside = any(cause_in(line) == Cause.TABLE_OUTSIDE_RAM for line in compiled.printed_errors)
    if is_outside and (op := table_after_transpose(graph)):
        return _in_the_model(compiled, graph, op, TABLE_OUTSIDE_RAM)
    return None


def _in_the_model(
    compiled: Compiled, graph: TosaGraph, op: Operator, known_as: str | None
) -> CompilerFault | None:
    """What the backend has added, such as a transpose, goes by the user's op before it."""
    nearest = [op, *graph.before(op, through=(*MOVING, "RESCALE")), *graph.after(op)]
    # Ops that are far apart can share a constant, which has no inputs.
    traced = [each for each in nearest if each.inputs and each.position in compiled.origins]
    if not traced:
        return None
    users = [each for each in traced if _is_the_users(each, compiled.origins[each.position])]
    origin = compiled.origins[(users or traced)[0].position]
    release = _ABSENT_FROM.get(known_as or "")
    # A fault that has turned up in that very release only looks like the known one.
    pin = f"ethos-u-vela=={release}" if release not in (None, version("ethos-u-vela")) else None
    return CompilerFault(**vars(origin.place(op.name.lower())), known_as=known_as, absent_from=pin)


def _is_the_users(op: Operator, origin: NodeOrigin) -> bool:
    """A layer in a `Sequential` has only its name, and the backend's transposes can copy that."""
    return bool(origin.source or (origin.is_in_a_module and op.name not in MOVING))


# The files with which Arm can replay a fault of Vela, with neither PyTorch nor this package.


def bug_report(
    number: int, compiled: Compiled, tensors: Mapping[str, Sequence[Array]]
) -> dict[str, bytes]:
    """For the delegate with that number. `tensors` has those of a call, if it could be called."""
    report, arguments = {}, []
    for argument in compiled.arguments:
        flag, _, value = argument.partition("=")
        if flag == "--config" and Path(value).is_absolute():
            report["vela.ini"], argument = Path(value).read_bytes(), "--config=vela.ini"
        arguments.append(argument)
    if tensors:
        arrays = {f"{kind}_{n}": x for kind, some in tensors.items() for n, x in enumerate(some)}
        np.savez(saved := io.BytesIO(), **arrays)
        report["wrong_call.npz"] = saved.getvalue()
    described = {
        "graph": f"delegate_{number}.tosa",
        "vela": version("ethos-u-vela"),
        "vela_arguments": arguments,
        "has_inputs": bool(tensors),
    }
    return report | {
        "wrong_call.json": json.dumps(described, indent=2).encode(),
        "repro.py": (Path(__file__).parent / "vela_repro.py.txt").read_bytes(),
        "npu.zip": _interpreter(),
    }


def _interpreter() -> bytes:
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for file in files(npu).iterdir():
            if file.name.endswith(".py"):
                archive.writestr(f"npu/{file.name}", file.read_bytes())
    return packed.getvalue()
