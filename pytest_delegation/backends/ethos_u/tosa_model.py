"""The TOSA reference model. This runs in the child, and imports no torch."""

from typing import Any


def run_tosa(flatbuffer: bytes, memories: list[Any]) -> list[Any]:
    """Give each flat array the shape that the graph declares, as the NPU would read it."""
    import tosa_reference_model as reference

    shapes = _input_shapes(flatbuffer)
    if len(shapes) != len(memories):
        raise ValueError(f"the graph has {len(shapes)} inputs, and the delegate {len(memories)}")
    arrays = [memory.reshape(shape) for memory, shape in zip(memories, shapes, strict=True)]
    outputs, status = reference.run(flatbuffer, arrays, initialize_variable_tensor_from_numpy=True)
    if status != reference.GraphStatus.TOSA_VALID:
        raise RuntimeError(f"the graph's status is {status.name}")
    return list(outputs)


def _input_shapes(flatbuffer: bytes) -> list[list[int]]:
    from tosa.TosaGraph import TosaGraph

    graph = TosaGraph.GetRootAs(flatbuffer)
    block = graph.Regions(0).Blocks(0)
    tensors = {t.Name(): t for t in map(block.Tensors, range(block.TensorsLength()))}
    inputs = [tensors[block.Inputs(index)] for index in range(block.InputsLength())]
    return [[tensor.Shape(dim) for dim in range(tensor.ShapeLength())] for tensor in inputs]
