"""The operators of a TOSA graph, and how they are connected. This imports no torch."""

import importlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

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
        """Such as INT8. The arguments of a reshape or a slice are no tensors, but of type SHAPE."""
        found = self._tensors.get(tensor)
        return self._type_names[found.Type()] if found else "SHAPE"

    def padding_of(self, op: Operator) -> tuple[int, ...]:
        """That of a convolution or a pool, on each side. Any other operator has none."""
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
