"""What a runner is given, and what it saw of each call of the lowered program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..findings import Findings

Array = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Call:
    outputs: list[Any]
    # Each 8- or 16-bit value that the program computed, in all the shapes and dim orders that
    # the program moved it into. None from a runner that cannot look inside.
    activations: Sequence[Sequence[Array]] | None = None


@dataclass(frozen=True)
class Serialized:
    """The file that would ship, with all that is known of it before it is run."""

    pte: bytes
    findings: Findings
    ptds: Sequence[bytes] = ()


# It loads a program once, and calls it on each flat list of inputs in turn.
Runner = Callable[[Serialized, list[list[Any]]], list[Call]]
