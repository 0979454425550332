"""The nodes by which a program's outputs are measured."""

from typing import Any

from ..graphs.exported import called_op
from .programs import Program

# Signed so that the highest score wins.
CHOICE_SIGNS = {"aten.argmax.default": 1, "aten.argmin.default": -1}


def measured_nodes(program: Program) -> list[Any]:
    """The outputs, with an argmax replaced by its scores, since a near tie can fall either way."""
    return [n.args[0] if called_op(n) in CHOICE_SIGNS else n for n in program.outputs]
