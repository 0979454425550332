"""The TOSA reference model. This runs in the child, and imports no torch."""

import struct
from collections.abc import Sequence
from typing import Any

from ...errors import ToolError
from ...isolation.blame import call_out
from .tosa_graph import TosaGraph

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
