"""What a rewrite is, and how its code is completed with the helpers that it calls."""

import ast
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..code import definitions_for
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

# A rewrite gives an expression in `x` and the op's tensors, or None if it does not apply. Lines
# before the expression define constants. The code may use `torch`, `F`, and any function that the
# rewrite's module has, which is then shown to the user along with it.
Write = Callable[[Op], str | None]


@dataclass(frozen=True)
class RewriteCode:
    name: str
    summary: str
    expression: str
    # The definitions stand in an order in which they can be run.
    definitions: tuple[str, ...]


@dataclass(frozen=True)
class Rewrite:
    write: Write
    summary: str
    ops: tuple[str, ...]

    def code_for(self, op: Op) -> RewriteCode | None:
        text = None
        if op.name in self.ops or ANY_OP in self.ops:
            text = self.write(op)
        elif ALIASES.get(op.name) in self.ops:
            text = self.write(replace(op, renamed=ALIASES[op.name]))
        if text is None:
            return None
        constants, _, expression = text.rpartition("\n")
        helpers = dict.fromkeys(definitions_for(text, self._source_of))
        summary = f"{op.name.strip('_')} {self.summary}"
        each = (str(ast.get_source_segment(constants, node)) for node in ast.parse(constants).body)
        return RewriteCode(self.write.__name__, summary, expression, (*helpers, *each))

    def _source_of(self, name: str) -> str | None:
        helper = self.write.__globals__.get(name)
        return inspect.getsource(helper).strip() if inspect.isfunction(helper) else None


# Where several apply to an op, the first is tried first.
REWRITES: list[Rewrite] = []


def rewrite(summary: str, *ops: str) -> Callable[[Write], Write]:
    def register(write: Write) -> Write:
        REWRITES.append(Rewrite(write, summary, ops))
        return write

    return register
