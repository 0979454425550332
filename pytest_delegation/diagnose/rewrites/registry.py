"""What a rewrite is, and how its code is completed with the helpers that it calls."""

import ast
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ..ops import Op

ANY_OP = "*"

# It gives an expression in `x` and the op's other tensors, or None if it does not apply. Lines
# before the expression define constants. The code may use `torch`, `F`, and any function that the
# rewrite's module has, which is then shown to the user along with it.
Write = Callable[[Op], str | None]


@dataclass(frozen=True)
class Code:
    name: str
    summary: str
    expression: str
    # They stand in an order in which they can be run.
    definitions: tuple[str, ...]


@dataclass(frozen=True)
class Rewrite:
    write: Write
    summary: str
    ops: tuple[str, ...]

    def code_for(self, op: Op) -> Code | None:
        text = self.write(op) if {op.name, ANY_OP} & {*self.ops} else None
        if text is None:
            return None
        constants, _, expression = text.rpartition("\n")
        helpers = dict.fromkeys(_helpers(text, self.write.__globals__))
        summary = f"{op.name.strip('_')} {self.summary}"
        definitions = (*helpers, constants) if constants else (*helpers,)
        return Code(self.write.__name__, summary, expression, definitions)


# Where several apply to an op, the first is tried first.
REWRITES: list[Rewrite] = []


def rewrite(summary: str, *ops: str) -> Callable[[Write], Write]:
    def register(write: Write) -> Write:
        REWRITES.append(Rewrite(write, summary, ops))
        return write

    return register


def names_in(code: str) -> list[str]:
    return [node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)]


def _helpers(code: str, known: dict[str, Any]) -> Iterator[str]:
    for name in names_in(code):
        if inspect.isfunction(helper := known.get(name)):
            source = inspect.getsource(helper).strip()
            yield from _helpers(source, helper.__globals__)
            yield source
