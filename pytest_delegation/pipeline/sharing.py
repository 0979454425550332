"""Whether the methods of a `.pte` share the buffers that they share in the model."""

from collections.abc import Collection, Mapping
from typing import Any

from ..findings import UnsharedBuffer
from ..graphs import pte
from ..graphs.method import own_name
from ..graphs.run import Program
from ..graphs.turns import Turns


def shared_buffers(programs: Mapping[str, Program], names: Collection[str]) -> dict[str, list[str]]:
    """The buffers that some method updates and that several use, each with those methods."""
    turns = Turns.of(programs, names)
    users = {name: [m for m in programs if name in turns.used_by(m)] for name in turns.buffers}
    return {name: methods for name, methods in users.items() if len(methods) > 1}


def unshared_buffers(
    program: Any, shared: Mapping[str, list[str]], names: Collection[str]
) -> tuple[UnsharedBuffer, ...]:
    places = {
        plan.name: {own_name(name, names): at for name, at in pte.named_buffers(plan).items()}
        for plan in program.execution_plan
    }
    has_arena = bool(pte.shared_arenas(program))
    if has_arena and not any(places.values()):
        # The file does not name its buffers, so only its numbers can show a fault.
        return ()
    found = []
    for buffer, methods in shared.items():
        offsets = {places[method][buffer] for method in methods if buffer in places[method]}
        is_one = has_arena and len(offsets) == 1 and None not in offsets
        found += [
            UnsharedBuffer(buffer=buffer, method=method, is_constant=is_one)
            for method in methods
            if not is_one or buffer not in places[method]
        ]
    return tuple(found)
