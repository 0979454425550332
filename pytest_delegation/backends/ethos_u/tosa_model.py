"""The TOSA reference model. This runs in the child, and imports no torch."""

import struct
from typing import Any

from ...errors import ToolError
from ...isolation.blame import call_out

# Where a basic block's table keeps its `outputs`, as in `TosaBasicBlock.Outputs`.
_OUTPUTS_SLOT = 12


def run_tosa(flatbuffer: bytes, memories: list[Any]) -> tuple[list[Any], list[list[Any]]]:
    """The graph's outputs, and its activations as `Call` describes them."""
    import tosa_reference_model as reference
    from tosa.TosaGraph import TosaGraph

    block = TosaGraph.GetRootAs(flatbuffer).Regions(0).Blocks(0)
    tensors = {tensor.Name(): tensor for tensor in _listed(block, "Tensors")}
    inputs, outputs = _listed(block, "Inputs"), _listed(block, "Outputs")
    if len(inputs) != len(memories):
        raise ToolError(f"the graph has {len(inputs)} inputs, and the delegate {len(memories)}")
    # Each flat array gets the shape that the graph declares, as the NPU would read it.
    values = {
        name: memory.reshape(_listed(tensors[name], "Shape"))
        for name, memory in zip(inputs, memories, strict=True)
    }
    activations = _activations(block, tensors)
    inner = [name for names in activations for name in names if name not in inputs + outputs]
    results, status = call_out(
        reference.run,
        _with_outputs(flatbuffer, block, outputs + inner),
        list(values.values()),
        initialize_variable_tensor_from_numpy=True,
    )
    if status != reference.GraphStatus.TOSA_VALID:
        raise ToolError(f"the graph's status is {status.name}")
    values |= zip(outputs + inner, results, strict=True)
    return [values[name] for name in outputs], [[values[n] for n in names] for names in activations]


def _activations(block: Any, tensors: dict[bytes, Any]) -> list[list[bytes]]:
    """The 8- and 16-bit tensors that depend on an input. Rearranged ones go with their source."""
    from tosa.DType import DType
    from tosa.Op import Op

    source_of = {name: name for name in _listed(block, "Inputs")}
    for operator in _listed(block, "Operators"):
        if read := [name for name in _listed(operator, "Inputs") if name in source_of]:
            rearranges = operator.Op() in (Op.RESHAPE, Op.TRANSPOSE, Op.IDENTITY)
            for name in _listed(operator, "Outputs"):
                source_of[name] = source_of[read[0]] if rearranges else name
    groups: dict[bytes, list[bytes]] = {}
    for name, source in source_of.items():
        if name in tensors and tensors[name].Type() in (DType.INT8, DType.INT16):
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


def _listed(table: Any, field: str) -> list[Any]:
    return list(map(getattr(table, field), range(getattr(table, f"{field}Length")())))
