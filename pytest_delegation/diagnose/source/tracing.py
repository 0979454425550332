"""Run the model as a debugger would, to see what an expression in its source really does.

An exported graph cannot show that: a call of `nn.Identity`, for one, leaves nothing in it.
"""

import ast
import dis
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ...execute.compare import Tolerance, agree
from ...execute.graphs.method import without_wrapper
from ...execute.graphs.sources import Frame, users_frame
from ...execute.layouts import is_float_tensor
from ...model.example import Inputs
from ...model.model import private_copy

# The instructions with which Python 3.11 and later carry out each kind of expression.
_INSTRUCTIONS: dict[type[ast.expr], tuple[str, ...]] = {
    ast.Call: ("CALL", "CALL_KW", "CALL_FUNCTION_EX"),
    ast.BinOp: ("BINARY_OP",),
    ast.Subscript: ("BINARY_SUBSCR", "BINARY_SLICE", "BINARY_OP"),
    ast.UnaryOp: ("UNARY_NEGATIVE",),
    ast.Attribute: ("LOAD_ATTR",),
}


@dataclass(frozen=True)
class Hit:
    """One time that an expression ran."""

    expression: ast.expr
    # What the watched expressions were just then, or None if they could not be evaluated.
    values: tuple[Any, ...] | None
    # The function that it is in, and the path of the module whose method that is.
    code: CodeType
    owner: str | None


class Tracer:
    def __init__(self, calls: Sequence[tuple[nn.Module, Inputs]]) -> None:
        """`calls` has each method of the model, with its example."""
        self._calls = calls
        self.of = cache(self._of)
        self.relies_on_writing = cache(self._relies_on_writing)
        callers = _Callers()
        # By a torch function's name and a line of a `forward`, the lines that called it there.
        self.lines = callers.lines
        # By a layer's path, the positions and the keywords of its arguments in each call.
        self.arguments: dict[str, set[tuple[int | str, ...]]] = {}

        def with_hooks(model: nn.Module) -> _Callers:
            for path, layer in model.named_modules(remove_duplicate=False):
                with suppress(RuntimeError):  # A scripted module takes no hook.
                    layer.register_forward_pre_hook(partial(self._note, path), with_kwargs=True)
            return callers

        self._run_copies(with_hooks)

    def _note(self, path: str, _: nn.Module, args: Sequence[Any], named: dict[str, Any]) -> None:
        self.arguments.setdefault(path, set()).add((*range(len(args)), *named))

    def _run_copies(self, watch: Callable[[nn.Module], AbstractContextManager[Any]]) -> None:
        """Run each method on a copy of the model, inside what `watch` makes for that copy."""
        for module, example in self._calls:
            copy = private_copy(module)
            watching = watch(without_wrapper(copy))
            with torch.no_grad(), suppress(Exception), watching:
                example.pass_to(copy)

    def _of(
        self, path: str, expressions: tuple[ast.expr, ...], watched: tuple[ast.expr, ...] = ()
    ) -> list[Hit]:
        """In the order of the graph's ops. A model that is itself a graph has none."""
        values = compile(f"[{', '.join(map(ast.unparse, watched))}]", path, "eval")
        runs: list[Hit] = []

        def with_stops(model: nn.Module) -> AbstractContextManager[None]:
            paths = {id(each): name for name, each in model.named_modules()}

            def note(expression: ast.expr, frame: FrameType) -> None:
                function = _function_around(frame)
                owner = paths.get(id(function.f_locals.get("self")))
                runs.append(Hit(expression, _evaluated(values, frame), function.f_code, owner))

            return _stops_at(path, expressions, note)

        self._run_copies(with_stops)
        return runs

    def _relies_on_writing(self, name: str) -> bool:
        """Whether the outputs change if this in-place op returns its result, and writes nothing."""
        try:
            return not all(
                computes_the_same(module, _OutOfPlace(module, name), [example])
                for module, example in self._calls
            )
        except Exception:
            return True


def _function_around(frame: FrameType) -> FrameType:
    """A comprehension can have a frame of its own."""
    while frame.f_code.co_name.startswith("<") and frame.f_back:
        frame = frame.f_back
    return frame


def _evaluated(code: CodeType, frame: FrameType) -> tuple[Any, ...] | None:
    with suppress(Exception):
        return tuple(eval(code, {**frame.f_globals, **frame.f_locals}))
    return None


@contextmanager
def _stops_at(
    path: str, expressions: Sequence[ast.expr], note: Callable[[ast.expr, FrameType], None]
) -> Iterator[None]:
    @cache
    def stops_in(code: CodeType) -> dict[int, ast.expr]:
        steps = dis.get_instructions(code)
        return {step.offset: each for step in steps for each in expressions if _does(step, each)}

    def on_step(frame: FrameType, event: str, _: object) -> Any:
        if event == "opcode" and (expression := stops_in(frame.f_code).get(frame.f_lasti)):
            note(expression, frame)
        return on_step

    def on_call(frame: FrameType, event: str, _: object) -> Any:
        if frame.f_code.co_filename != path or not stops_in(frame.f_code):
            return None
        # Python 3.13 reports single instructions only for a frame that has its tracer by now.
        frame.f_trace = on_step
        frame.f_trace_opcodes = True
        return on_step

    # Python 3.12 reports them only if some frame has asked before tracing begins.
    sys._getframe().f_trace_opcodes = True
    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


def _does(step: dis.Instruction, expression: ast.expr) -> bool:
    at = step.positions
    if at is None or step.opname not in _INSTRUCTIONS[type(expression)]:
        return False
    ends_there = (at.end_lineno, at.end_col_offset) == (
        expression.end_lineno,
        expression.end_col_offset,
    )
    begins_there = (at.lineno, at.col_offset) == (expression.lineno, expression.col_offset)
    # In a chain of several lines, Python has a method or an attribute begin at its name.
    return ends_there and (begins_there or isinstance(expression, ast.Call | ast.Attribute))


class _Callers(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[tuple[str, Frame], list[Frame]] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe())]
        frames = [(code.co_name, Frame(code.co_filename, line)) for code, line in reversed(stack)]
        forward = users_frame(frame for name, frame in frames if name == "forward")
        if forward and (line := users_frame(frame for _, frame in frames)):
            self.lines.setdefault((function.__name__.strip("_"), forward), []).append(line)
        return function(*args, **(kwargs or {}))


class _OutOfPlace(nn.Module):
    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _OnACopy(self.name):
            return self.model(*args, **kwargs)


class _OnACopy(TorchFunctionMode):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("inplace") or function.__name__.strip("_") == self._name:
            args = (args[0].clone(), *args[1:])
        return function(*args, **kwargs)


# Confirm that two modules give the same floats.


def computes_the_same(one: nn.Module, other: nn.Module, samples: Iterable[Inputs]) -> bool:
    # A call may change a buffer, so copies are run.
    one, other = private_copy(one), private_copy(other)
    with torch.no_grad():
        return all(
            _is_close(expected, actual)
            for sample in samples
            for expected, actual in zip(
                tree_leaves(sample.pass_to(one)), tree_leaves(sample.pass_to(other)), strict=True
            )
        )


def _is_close(expected: Any, actual: Any) -> bool:
    has_the_dtype = getattr(expected, "dtype", None) == getattr(actual, "dtype", None)
    tolerance = Tolerance(share_of_peak=1e-4 if is_float_tensor(expected) else 0)
    return has_the_dtype and agree(expected, actual, tolerance)
