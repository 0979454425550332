"""Skip the lowering inside a `lower` function, if the cache has seen that very lowering.

The function itself always runs to its end. Its call of `to_edge_transform_and_lower` or `to_edge`
begins a chain, which goes on with `transform`, `to_backend` and `to_executorch`. If the chain is
all that the function does with a program, then the graph and the calls say what it returns.

So each result is watched. The first time, it is real. A later time it is an empty stand-in, and the
calls are only noted. Whoever looks into a stand-in all the same, during the call or after the
check, sets off the real calls, and finds what they would have found.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from executorch.exir import EdgeProgramManager, ExecutorchProgramManager
from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs
from executorch.exir.program import _program
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from ..cache.lowering import LoweringKey, where_the_user_is
from ..cache.opaque import Opaque
from ..graphs.flatc import flatc_found
from ..isolation.blame import call_out
from ..isolation.opened_files import files_noted

_FIRST_CALLS = ("to_edge_transform_and_lower", "to_edge")
_LATER_CALLS = {
    "transform": EdgeProgramManager,
    "to_backend": EdgeProgramManager,
    "to_executorch": ExecutorchProgramManager,
}
# These keep the scales that they find, where a script can read them.
_PASSES_WITH_RESULTS = (QuantizeInputs, QuantizeOutputs)


class Chain:
    def __init__(self, key: LoweringKey, on_skip: Callable[[str, ExportedProgram], None]) -> None:
        """`on_skip` gets each method that would have been lowered."""
        self.has_skipped = False
        self._key, self._on_skip = key, on_skip
        self._results: list[Any] = []
        # The calls that were skipped, each with its stand-in.
        self._owed: list[tuple[Callable[[], Any], Any]] = []
        # All that is watched, and the own classes of those that are watched right now.
        self._watched: list[Any] = []
        self._classes: list[type] = []
        # It has been given up, or upstream is at work and may call itself.
        self._lets_through = False

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as patches:
            for name in _FIRST_CALLS:
                # Scripts import these by name, so the patch sits inside their decorator.
                if cell := decorated_by(getattr(_program, name)):
                    patches.callback(setattr, cell, "cell_contents", cell.cell_contents)
                    cell.cell_contents = partial(self._first_call, name, cell.cell_contents)
            try:
                yield
            finally:
                # The function may have kept a stand-in, which must still come true.
                if not self._owed:
                    self._lets_through = True
                    self._stop_watching()

    def finish(self, returned: object) -> None:
        """Complete the key with what the function has returned."""
        numbers = [number for number, each in enumerate(self._results) if each is returned]
        if numbers and not self._lets_through:
            try:
                self._key.finish(numbers[0])
            except Opaque as reason:
                self._key.why_none = reason

    def _first_call(self, name: str, lower: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        call = partial(call_out, lower, *args, **named)
        if self._results and not self._lets_through:
            self._give_up(where_the_user_is().opaque("lowers more than once"))
        if self._lets_through:
            return call()
        others = dict(call_out(inspect.signature(lower).bind, *args, **named).arguments)
        given = others.pop("programs")
        programs = given if isinstance(given, dict) else {"forward": given}
        try:
            if not all(isinstance(each, ExportedProgram) for each in programs.values()):
                raise where_the_user_is().opaque(f"gives {name} no exported program")
            self.has_skipped = self._key.begin(programs, name, others)
        except Opaque as reason:
            self._give_up(reason)
            return call()
        if self.has_skipped:
            for method, program in programs.items():
                self._on_skip(method, program)
        return self._made_or_owed(call, EdgeProgramManager, others)

    def _later_call(self, edge: Any, name: str, /, *args: Any, **named: Any) -> Any:
        def call() -> Any:
            return call_out(getattr(edge, name), *args, **named)

        self._stop_watching()
        try:
            if not self._lets_through:
                self._key.go_on(name, (edge, args, named), self._results)
        except Opaque as reason:
            self._give_up(reason)
        if self._lets_through:
            return call()
        return self._made_or_owed(call, _LATER_CALLS[name], (args, named))

    def _made_or_owed(self, call: Callable[[], Any], kind: type, arguments: object) -> Any:
        result: Any
        if self.has_skipped:
            result = object.__new__(kind)
            self._owed.append((call, result))
        else:
            # This stays so if the call raises. No key stands for a function that catches that.
            self._lets_through = True
            with files_noted() as opened:
                result = call()
            try:
                self._key.note_files(opened)
            except Opaque as reason:
                self._give_up(reason)
                return result
            self._lets_through = False
        self._results.append(result)
        passes = [each for each in tree_leaves(arguments) if isinstance(each, _PASSES_WITH_RESULTS)]
        self._watched = list(
            {id(each): each for each in (*self._watched, result, *passes)}.values()
        )
        self._classes = [type(each) for each in self._watched]
        for each in self._watched:
            each.__class__ = self._watched_kind(type(each))
        return result

    def _watched_kind(self, kind: type) -> type:
        def touch() -> None:
            self._give_up(where_the_user_is().opaque("looks into the lowered program"))

        def get(watched: Any, name: str) -> Any:
            if name == "__class__":
                return kind
            if name in _LATER_CALLS and kind is EdgeProgramManager:
                return partial(self._later_call, watched, name)
            touch()
            return getattr(watched, name)

        def change(how: Callable[..., None]) -> Callable[..., None]:
            def changed(watched: Any, *args: Any) -> None:
                touch()
                how(watched, *args)

            return changed

        hooks = {"__getattribute__": get, "__setattr__": change(setattr)}
        return type(kind.__name__, (kind,), {**hooks, "__delattr__": change(delattr)})

    def _stop_watching(self) -> None:
        for each, kind in zip(self._watched, self._classes, strict=False):
            object.__setattr__(each, "__class__", kind)
        self._classes = []

    def _give_up(self, reason: Opaque) -> None:
        self._lets_through = True
        self._key.why_none = self._key.why_none or reason
        self._stop_watching()
        owed, self._owed = self._owed, []
        for call, stand_in in owed:
            with flatc_found():
                vars(stand_in).update(vars(call()))


def decorated_by(wrapper: Any) -> Any:
    """The cell in which ExecuTorch's `et_logger` keeps the function, or None if that has moved."""
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
    return cells.get("func")
