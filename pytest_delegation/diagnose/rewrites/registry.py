"""What a rewrite is, and how its code is completed with the helpers that it calls."""

import ast
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..ops import Op

ANY_OP = "*"
# By another name of an op, which takes the same arguments, the usual one.
ALIASES = {
    **{f"arc{name}": f"a{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **{
        f"special_{name}": name
        for name in (
            *("erf", "erfc", "exp2", "expm1", "log1p", "log_softmax", "logit", "logsumexp"),
            *("round", "softmax"),
        )
    },
    "absolute": "abs",
    "broadcast_to": "expand",
    "clip": "clamp",
    "divide": "div",
    "fix": "trunc",
    "ger": "outer",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "linalg_matmul": "matmul",
    "multiply": "mul",
    "narrow_copy": "narrow",
    "negative": "neg",
    "not_equal": "ne",
    "special_expit": "sigmoid",
    "subtract": "sub",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    "true_divide": "div",
    "unsafe_chunk": "chunk",
    "unsafe_split": "split",
}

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
        text = None
        if op.name in self.ops or ANY_OP in self.ops:
            text = self.write(op)
        elif ALIASES.get(op.name) in self.ops:
            text = self.write(replace(op, renamed=ALIASES[op.name]))
        if text is None:
            return None
        constants, _, expression = text.rpartition("\n")
        helpers = dict.fromkeys(_helpers(text, self.write.__globals__))
        summary = f"{op.name.strip('_')} {self.summary}"
        each = (str(ast.get_source_segment(constants, node)) for node in ast.parse(constants).body)
        return Code(self.write.__name__, summary, expression, (*helpers, *each))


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
