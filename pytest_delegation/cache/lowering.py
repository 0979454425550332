"""The key of the lowering inside a `lower` function: its graph, and each call that it went through.

It needs nothing of the function's code, so it also serves one that cannot be followed.
"""

import dataclasses
import traceback
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from ..graphs.exported import all_nodes
from ..graphs.sources import Site, is_users_file, site_of
from ..isolation.opened_files import OpenedFiles, note_read
from .bytecode import without_lines
from .fingerprint import PLAIN_TYPES, ambient_settings, as_lowered, digest
from .opaque import Opaque, Origin, origin_in
from .patches import require_unpatched
from .reach import Reach
from .store import Store
from .trusted import EXPORT_FUNCTION

# These entries of a node's `meta` change with a moved line, or from one export to the next.
_FLEETING = ("stack_trace", "seq_nr")


class LoweringKey:
    """It is told of each call. Any method may raise `Opaque`, after which there is no key."""

    def __init__(self, store: Store, settings: str, root: Path, *, may_skip: bool) -> None:
        # It is set once the function has returned what came of these calls, untouched.
        self.key: str | None = None
        self.why_none: Opaque | None = None
        self.sites: list[Site] = []
        self._store, self._settings, self._root, self._may_skip = store, settings, root, may_skip
        self._calls: list[str] = []
        self._files: dict[str, str | None] = {}
        # The result of the first call shares these with the function, which could change them.
        self._shared: object = None
        self._shared_at_first = ""

    def begin(self, programs: Mapping[str, ExportedProgram], name: str, others: Any) -> bool:
        """Note the call that takes the exported programs. True if it has been made before."""
        graphs = {method: (as_lowered(each), _marks(each)) for method, each in programs.items()}
        self._calls = [digest(self._settings, graphs, self._describe(name, others, ()))]
        self.sites = [site_of(n, self._root) for each in programs.values() for n in all_nodes(each)]
        weights = [(each.state_dict, each.constants) for each in programs.values()]
        self._shared = weights, others.get("constant_methods")
        self._shared_at_first = digest(self._shared)
        known = self._store.read_if_files_hold(self._calls[0]) if self._may_skip else None
        if known:
            self._files = known["files"]
            for path in self._files:
                note_read(path)
        return bool(known)

    def go_on(self, name: str, arguments: Any, results: Sequence[object]) -> None:
        """Note a call of a method of one of the `results` so far, which is among `arguments`."""
        self._calls.append(self._describe(name, arguments, results))

    def note_files(self, opened: OpenedFiles) -> None:
        """The files of a call that was really made."""
        require_only_reading(opened, where_the_user_is())
        self._files |= opened.read

    def finish(self, returned: int) -> None:
        """The function has returned the result of the call with this number."""
        if digest(self._shared) != self._shared_at_first:
            raise Opaque("lower changes the weights after it has lowered them")
        self.key = digest(self._calls, returned, sorted(self._files.items()))

    def remember(self, *, has_findings: bool) -> None:
        """With findings under `key`, the next function that begins like this may skip lowering."""
        if has_findings:
            self._store.write_with_files(self._calls[0], {}, self._files)
        elif self._calls and not self._may_skip:
            # To skip has just gone wrong, and would cost a second call in every run.
            self._store.write(self._calls[0], None)

    def _describe(self, name: str, arguments: Any, results: Sequence[object]) -> str:
        require_unpatched()
        origin = where_the_user_is()
        configs = [each for each in tree_leaves(arguments) if dataclasses.is_dataclass(each)]
        try:
            reach = Reach(arguments, subject="it", trust=EXPORT_FUNCTION, known=results)
        except Opaque:
            reach = None
        # A pass or a partitioner of the user's must run, since it may do anything on the side.
        if reach is None or reach.has_users_code:
            raise origin.opaque(f"gives {name} an argument that the cache cannot follow")
        if any(getattr(each, "emit_stacktrace", False) for each in configs):
            raise origin.opaque("puts source lines into the program")
        # What the function does on its way here may have changed one of upstream's tables.
        callers = Reach(tuple(without_lines(frame.f_code) for frame, _ in _users_frames()))
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return digest(name, reach.digest, callers.digest, ambient_settings(), modes)


def require_only_reading(opened: OpenedFiles, origin: Origin) -> None:
    """Code that is skipped writes nothing, so code that leaves a file behind must always run."""
    if opened.written:
        raise origin.opaque(f"writes {opened.written[0].name}")
    if opened.unseen:
        raise origin.opaque(opened.unseen[0])


def where_the_user_is() -> Origin:
    for frame, number in _users_frames():
        return origin_in(frame.f_code, number)
    return Origin("lower")


def _users_frames() -> list[Any]:
    """Those of the `lower` function and its helpers, from the innermost on."""
    frames = traceback.walk_stack(None)
    inside = takewhile(lambda each: each[0].f_code.co_name != "call_own_function", frames)
    return [each for each in inside if is_users_file(each[0].f_code.co_filename)]


def _marks(program: ExportedProgram) -> list[object]:
    """What the function may have written on the nodes, for a partitioner or a pass to read."""
    return [
        {
            str(key): value if type(value) in PLAIN_TYPES else None
            for key, value in sorted(node.meta.items(), key=lambda entry: str(entry[0]))
            if key not in _FLEETING
        }
        for node in all_nodes(program)
    ]
