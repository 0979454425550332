"""A TOSA graph's operators, and the TOSA reference model. The child uses both, without torch."""

import importlib
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ...core.errors import ToolError
from ...upstream.blame import call_out

_PADDED = {
    "CONV2D": "Conv2dAttribute",
    "DEPTHWISE_CONV2D": "DepthwiseConv2dAttribute",
    "MAX_POOL2D": "MaxPool2dAttribute",
    "AVG_POOL2D": "AvgPool2dAttribute",
}


@dataclass(frozen=True)
class Operator:
    # Vela calls it the operator's `ext_key`.
    position: int
    name: str
    inputs: tuple[bytes, ...]
    outputs: tuple[bytes, ...]


class TosaGraph:
    """Tensors go by their names. Of a graph with control flow, this is the outermost block."""

    def __init__(self, flatbuffer: bytes) -> None:
        from tosa import DType, Op, TosaGraph

        root = TosaGraph.TosaGraph.GetRootAs(flatbuffer)
        op_names, self._type_names = (
            {number: name for name, number in vars(enum).items()} for enum in (Op.Op, DType.DType)
        )
        self.has_control_flow = root.RegionsLength() > 1
        self.block = root.Regions(0).Blocks(0)
        self.inputs, self.outputs = _listed(self.block, "Inputs"), _listed(self.block, "Outputs")
        self.operators = [
            Operator(position, op_names[op.Op()], _listed(op, "Inputs"), _listed(op, "Outputs"))
            for position, op in enumerate(_listed(self.block, "Operators"))
        ]
        self._tensors = {tensor.Name(): tensor for tensor in _listed(self.block, "Tensors")}
        self._makers = {name: op for op in self.operators for name in op.outputs}

    def shape_of(self, tensor: bytes) -> tuple[int, ...]:
        return _listed(self._tensors[tensor], "Shape")

    def type_of(self, tensor: bytes) -> str:
        """A name such as INT8. The arguments of a reshape or a slice have the type SHAPE."""
        found = self._tensors.get(tensor)
        return self._type_names[found.Type()] if found else "SHAPE"

    def padding_of(self, op: Operator) -> tuple[int, ...]:
        """The padding of a convolution or a pool, on each side. Any other operator has none."""
        if (kind := _PADDED.get(op.name)) is None:
            return ()
        table = self.block.Operators(op.position).Attribute()
        attribute = getattr(importlib.import_module(f"tosa.{kind}"), kind)()
        attribute.Init(table.Bytes, table.Pos)
        return _listed(attribute, "Pad")

    def maker_of(self, tensor: bytes) -> Operator | None:
        return self._makers.get(tensor)

    def before(self, op: Operator, through: Collection[str] = ()) -> list[Operator]:
        """The operators that feed it, directly or by way of those named in `through`."""
        found = [maker for name in op.inputs if (maker := self.maker_of(name))]
        # The list grows while it is read.
        for each in found:
            if each.name in through:
                found += [maker for maker in self.before(each) if maker not in found]
        return found

    def after(self, op: Operator, through: Collection[str] = ()) -> list[Operator]:
        """The operators that it feeds, directly or by way of those named in `through`."""
        found, reached = [], set(op.outputs)
        for each in self.operators[op.position + 1 :]:
            if not reached.isdisjoint(each.inputs):
                found.append(each)
                reached.update(each.outputs if each.name in through else ())
        return found


def _listed(table: Any, field: str) -> tuple[Any, ...]:
    return tuple(map(getattr(table, field), range(getattr(table, f"{field}Length")())))


# The TOSA reference model. This runs in the child, and imports no torch.


# Where a basic block's table keeps its `outputs`, as in `TosaBasicBlock.Outputs`.
_OUTPUTS_SLOT = 12


def run_tosa(flatbuffer: bytes, memories: list[Any]) -> tuple[list[Any], list[list[Any]]]:
    """The graph's outputs, and its activations as `Call` describes them."""
    graph = TosaGraph(flatbuffer)
    activations = _activations(graph)
    values = values_of(flatbuffer, graph, memories, [n for names in activations for n in names])
    outputs = [values[name] for name in graph.outputs]
    return outputs, [[values[name] for name in names] for names in activations]


def outputs_of(flatbuffer: bytes, memories: list[Any]) -> list[Any]:
    graph = TosaGraph(flatbuffer)
    values = values_of(flatbuffer, graph, memories, ())
    return [values[name] for name in graph.outputs]


def values_of(
    flatbuffer: bytes, graph: TosaGraph, memories: list[Any], wanted: Sequence[bytes]
) -> dict[bytes, Any]:
    """By name: the inputs, the outputs and the `wanted` tensors."""
    import tosa_reference_model as reference

    if len(graph.inputs) != len(memories):
        counts = f"{len(graph.inputs)} inputs, and the delegate {len(memories)}"
        raise ToolError(f"the graph has {counts}")
    # Each flat array gets the shape that the graph declares, as the NPU would read it.
    values = {
        name: memory.reshape(graph.shape_of(name))
        for name, memory in zip(graph.inputs, memories, strict=True)
    }
    names = [*graph.outputs, *(name for name in wanted if name not in graph.inputs + graph.outputs)]
    results, status = call_out(
        reference.run,
        _with_outputs(flatbuffer, graph.block, names),
        list(values.values()),
        initialize_variable_tensor_from_numpy=True,
    )
    if status != reference.GraphStatus.TOSA_VALID:
        raise ToolError(f"the graph's status is {status.name}")
    return values | dict(zip(names, results, strict=True))


def _activations(graph: TosaGraph) -> list[list[bytes]]:
    """The 8- and 16-bit tensors that depend on an input. Rearranged ones go with their source."""
    source_of = {name: name for name in graph.inputs}
    for operator in graph.operators:
        if read := [name for name in operator.inputs if name in source_of]:
            rearranges = operator.name in ("RESHAPE", "TRANSPOSE", "IDENTITY")
            for name in operator.outputs:
                source_of[name] = source_of[read[0]] if rearranges else name
    groups: dict[bytes, list[bytes]] = {}
    for name, source in source_of.items():
        if graph.type_of(name) in ("INT8", "INT16"):
            groups.setdefault(source, []).append(name)
    return list(groups.values())


def _with_outputs(flatbuffer: bytes, block: Any, names: list[bytes]) -> bytes:
    """The same graph with other outputs, because the reference model returns nothing else.

    Offsets in a flatbuffer point forward, so the new vector and its strings can go at the end.
    """
    data = bytearray(flatbuffer)

    def point_at_end(offset: int) -> None:
        data.extend(bytes(-len(data) % 4))
        struct.pack_into("<I", data, offset, len(data) - offset)

    point_at_end(block._tab.Pos + block._tab.Offset(_OUTPUTS_SLOT))
    first_item = len(data) + 4
    data += struct.pack("<I", len(names)) + bytes(4 * len(names))
    for position, name in enumerate(names):
        point_at_end(first_item + 4 * position)
        data += struct.pack("<I", len(name)) + name + b"\0"
    return bytes(data)
