"""A rewrite at one place in the user's model, with all the ops that pasting it there changes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import nn

from ..ops import Op
from ..rewrites import REWRITES, Code, Rewrite
from ..rewrites.registry import names_in
from .layers import Layer, is_whole_layer, layer_of
from .source import WrittenCall, WrittenCalls


@dataclass(frozen=True)
class Edit:
    code: Code
    ops: tuple[Op, ...]
    # What the code takes the place of. With neither, the user has to find the op.
    call: WrittenCall | None = field(default=None, compare=False)
    layer: Layer | None = field(default=None, compare=False)


def used_tensors(code: Code, op: Op) -> list[str]:
    return [name for name in op.tensors if name in names_in(code.expression)]


class Edits:
    def __init__(self, ops: Sequence[Op], model: nn.Module) -> None:
        self._ops = ops
        self._calls = WrittenCalls(ops, model)

    def of(self, op: Op, *, first: Sequence[Rewrite] = ()) -> Iterator[Edit]:
        """`first` are rewrites for the op's kind of fault, which go before the registered ones."""
        rewrites = (*first, *REWRITES)
        # A size that depends on the data cannot be written down.
        for rewrite in rewrites if op.has_known_shapes else ():
            if code := rewrite.code_for(op):
                yield self._placed(rewrite, code, op)

    def _placed(self, rewrite: Rewrite, code: Code, op: Op) -> Edit:
        def suits(ops: Sequence[Op]) -> bool:
            return all(rewrite.code_for(each) == code for each in ops)

        as_layer = None
        if layer := layer_of(op):
            ops = [e for e in self._ops if (other := layer_of(e)) and other.path == layer.path]
            ops = [each for each in ops if each.name != "zeros"]
            if all(is_whole_layer(each, self._ops) for each in ops) and suits(ops):
                as_layer = Edit(code, tuple(ops), layer=layer)
        call = self._calls.of(op)
        if call and {*used_tensors(code, op)} <= call.arguments.keys() and suits(call.ops):
            is_installed = "site-packages" in call.file.path
            return as_layer if as_layer and is_installed else Edit(code, call.ops, call=call)
        return as_layer or Edit(code, (op,))
