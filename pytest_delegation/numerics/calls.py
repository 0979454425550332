"""What a runner saw of one call of the lowered program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Call:
    outputs: list[Any]
    # Each 8- or 16-bit value that the program computed, in all the shapes and dim orders that
    # the program moved it into. None from a runner that cannot look inside.
    activations: Sequence[Sequence[Array]] | None = None


# Takes the flat inputs of each call, and makes the calls in turn, from the initial state.
MakeCalls = Callable[[list[list[Any]]], list[Call]]
