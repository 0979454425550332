"""The nodes by which a program's outputs are measured."""

from dataclasses import dataclass
from typing import Any

from ..graphs.exported import called_op, named_arguments
from .programs import Program

_SIGNS = {"aten.argmax.default": 1, "aten.argmin.default": -1}
_CASTS = ("aten.to.", "aten._to_copy.", "dim_order_ops._to_dim_order_copy.")


@dataclass(frozen=True)
class Picks:
    """An output that is an argmax or argmin of `scores`."""

    scores: Any
    dim: int | None
    # The score times this is highest for the element that is picked.
    sign: int


def picks_of(output: Any) -> Picks | None:
    # Arm's quantizer adds a cast to int32.
    while called_op(output).startswith(_CASTS):
        output = output.args[0]
    if called_op(output) not in _SIGNS:
        return None
    return Picks(output.args[0], named_arguments(output).get("dim"), _SIGNS[called_op(output)])


def measured_nodes(program: Program) -> list[Any]:
    """The outputs, with an argmax replaced by its scores, since a near tie can fall either way."""
    return [picks.scores if (picks := picks_of(node)) else node for node in program.outputs]
