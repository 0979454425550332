"""Find the expression in the user's source that made an op, and those of its arguments."""

import ast
import copy
import linecache
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TypeVar

from torch import nn
from torch.fx import GraphModule

from ...execute.graphs.exported import named_arguments
from ...execute.graphs.sources import Frame, called_function, frame_of
from ..ops import Layer, Op, attribute_of, is_whole_layer, layer_of
from .tracing import Hit, Tracer

Around = TypeVar("Around", bound=ast.AST)

_USUAL_MODULES = {"torch", "nn", "F"}
# The attributes of a tensor that are ops, with their names in ATen.
_ATTRIBUTES = {"T": "numpy_T", "H": "matrix_H", "mT": "mT", "mH": "mH"}


class SourceFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self.lines = linecache.getlines(path)
        self._tree = ast.Module([], [])
        # A saved program can name a file that has become something else.
        with suppress(SyntaxError, ValueError):
            self._tree = ast.parse("".join(self.lines))
        self.parents = {
            child: node for node in ast.walk(self._tree) for child in ast.iter_child_nodes(node)
        }

    def expressions_at(self, frame: Frame) -> list[ast.expr]:
        """The expressions that Python ascribes to the frame's line."""
        if frame.text and frame.text.strip() != linecache.getline(self.path, frame.number).strip():
            return []
        expressions = (node for node in self.parents if isinstance(node, ast.expr))
        return [node for node in expressions if frame.number in _lines_of(node)]

    def ancestors(self, node: ast.AST) -> list[ast.AST]:
        parent = self.parents.get(node)
        return [parent, *self.ancestors(parent)] if parent else []

    def around(self, node: ast.AST, kind: type[Around]) -> Around | None:
        """The innermost function or class that the node is in."""
        return next((each for each in self.ancestors(node) if isinstance(each, kind)), None)

    def is_module(self, expression: ast.expr) -> bool:
        """True for the `F` of `F.relu(x)`, and false for the `x` of `x.relu()`."""
        root = ast.unparse(expression).partition(".")[0]
        return is_dotted_name(expression) and root in self.imports.keys() | _USUAL_MODULES

    @cached_property
    def imports(self) -> dict[str, str]:
        """The full name of what each imported name stands for."""
        found = {}
        for node, parent in self.parents.items():
            if isinstance(node, ast.alias):
                package = f"{parent.module}." if isinstance(parent, ast.ImportFrom) else ""
                name = node.name if node.asname else node.name.partition(".")[0]
                found[node.asname or name] = f"{package}{name}"
        return found

    def assigns(self, name: str) -> bool:
        return any(
            (isinstance(node, ast.arg) and node.arg == name)
            or (isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name)
            or (isinstance(node, ast.Name) and node.id == name and type(node.ctx) is ast.Store)
            for node in self.parents
        )


def is_dotted_name(expression: ast.expr) -> bool:
    if isinstance(expression, ast.Attribute):
        return is_dotted_name(expression.value)
    return isinstance(expression, ast.Name)


def _lines_of(node: ast.AST) -> tuple[int | None, ...]:
    if isinstance(node, ast.Call):
        # A method in a chain of several lines may count for the line of its name.
        return node.lineno, node.func.end_lineno
    if isinstance(node, ast.Attribute) and node.attr in _ATTRIBUTES:
        return node.lineno, node.end_lineno
    return (node.lineno,) if isinstance(node, ast.BinOp | ast.Subscript | ast.UnaryOp) else ()


_OPERATORS = {
    ast.Add: ("add", "radd"),
    ast.Sub: ("sub", "rsub"),
    ast.Mult: ("mul", "rmul"),
    ast.Div: ("div", "rdiv", "truediv", "rtruediv"),
    ast.Pow: ("pow", "rpow"),
}


@dataclass(frozen=True)
class WrittenCall:
    file: SourceFile
    expression: ast.expr
    # By the names that the op's tensors have in a rewrite.
    arguments: dict[str, ast.expr]
    # All ops that the expression makes, as when it is in a loop or its module is used twice.
    ops: tuple[Op, ...]
    # One for each op. A model that is itself a graph runs no source, and so has none.
    runs: tuple[Hit, ...]


class WrittenCalls:
    def __init__(self, ops: Sequence[Op], model: nn.Module, runs: Tracer) -> None:
        self._ops = ops
        self._model = model
        self._has_graph = any(isinstance(each, GraphModule) for each in model.modules())
        self._runs = runs
        self._frames = _frames_of(ops, runs)
        self._file = cache(SourceFile)

    def of(self, op: Op) -> WrittenCall | None:
        """The call that made the op, or None if editing it might not do what was tried."""
        if (frame := self._frames[op]) is None:
            return None
        file, name, layer = self._file(frame.file), _name(op), layer_of(op)
        candidates = tuple(each for each in file.expressions_at(frame) if name in _names(each))
        alike = [each for each in self._ops if (self._frames[each], _name(each)) == (frame, name)]
        runs = self._runs.of(file.path, candidates) if candidates else []
        if len(runs) == len(alike):
            expression = runs[alike.index(op)].expression
            pairs = zip(alike, runs, strict=True)
            ops = tuple(each for each, run in pairs if run.expression is expression)
        elif self._has_graph and not runs and len(candidates) == 1 and layer is None:
            # A graph runs no source. But unlike a layer's name, a function's is always one op.
            expression, ops = candidates[0], tuple(alike)
        else:
            # The line also does something else, such as calling an `nn.Identity`.
            return None
        own = tuple(run for run in runs if run.expression is expression)
        if op.writes_in_place and not _result_is_all_that_counts(expression, file):
            return None
        if layer is None:
            arguments = _function_arguments(op, expression, file)
            return WrittenCall(file, expression, arguments, ops, own)
        if not all(is_whole_layer(each, self._ops) for each in ops):
            return None
        if self._has_idle_owner(file.around(expression, ast.ClassDef), own):
            return None
        assert isinstance(expression, ast.Call)
        return WrittenCall(file, expression, _layer_arguments(op, layer, expression), ops, own)

    def _has_idle_owner(self, kind: ast.ClassDef | None, runs: Sequence[Hit]) -> bool:
        """Whether a module has the line and did not run it, as a head for training does."""
        owners = {run.owner for run in runs}
        return kind is not None and any(
            path not in owners and kind.name in (base.__name__ for base in type(module).__mro__)
            for path, module in self._model.named_modules()
        )


def _frames_of(ops: Sequence[Op], runs: Tracer) -> dict[Op, Frame | None]:
    """An export that is not strict names only lines of `forward`. The run shows its helpers'."""
    frames = {op: frame_of(op.result) for op in ops}
    alike: dict[tuple[str, Frame], list[Op]] = {}
    for op, frame in frames.items():
        if frame:
            alike.setdefault((called_function(op.result), frame._replace(text="")), []).append(op)
    for (name, frame), group in alike.items():
        lines = runs.lines.get((name, frame), [])
        if len(lines) == len(group) and set(lines) != {frame}:
            frames.update(zip(group, lines, strict=True))
    return frames


def _attribute(layer: Layer) -> str:
    return layer.path.removeprefix(layer.caller).lstrip(".")


def _name(op: Op) -> str:
    if layer := layer_of(op):
        return f"self.{_attribute(layer)}"
    if op.name in _ATTRIBUTES.values():
        return op.name
    return re.sub("^(special|linalg)_", "", called_function(op.result))


def _names(expression: ast.expr) -> tuple[str, ...]:
    """The names of the ops that it could have made."""
    if isinstance(expression, ast.BinOp):
        return _OPERATORS.get(type(expression.op), ())
    if isinstance(expression, ast.UnaryOp):
        return ("neg",) if isinstance(expression.op, ast.USub) else ()
    if isinstance(expression, ast.Attribute):
        return (_ATTRIBUTES[expression.attr],)
    if not isinstance(expression, ast.Call):
        return ("getitem",)
    called = ast.unparse(expression.func)
    if re.fullmatch(r"self(\.\w+|\[\d+\])+", called):
        layer = called.replace("[", ".").replace("]", "")
        # `self.mask.flip(0)` is a method of a tensor, and `self.relu(x)` never is.
        return (layer, called.rpartition(".")[2]) if called.count(".") > 1 else (layer,)
    return (called.rpartition(".")[2].strip("_"),)


def _layer_arguments(op: Op, layer: Layer, call: ast.Call) -> dict[str, ast.expr]:
    owner = ast.unparse(call.func)
    held = {name: attribute_of(layer, value, owner) for name, value in op.tensors.items()}
    passed = zip((name for name in held if not held[name]), _plain(call.args), strict=False)
    parsed = {name: ast.parse(text, mode="eval").body for name, text in held.items() if text}
    return dict(passed) | parsed


def _function_arguments(op: Op, expression: ast.expr, file: SourceFile) -> dict[str, ast.expr]:
    if isinstance(expression, ast.Subscript | ast.Attribute):
        return {"x": expression.value}
    if isinstance(expression, ast.UnaryOp):
        return {"x": expression.operand}
    if isinstance(expression, ast.BinOp):
        positional, named = [expression.left, expression.right], {}
    else:
        assert isinstance(expression, ast.Call)
        positional = _plain(expression.args)
        named = {each.arg: each.value for each in expression.keywords}
        if isinstance(method := expression.func, ast.Attribute) and not file.is_module(
            method.value
        ):
            positional.insert(0, method.value)
        # Unlike the built-in functions, those in Python have an order of their own.
        if op.result.meta["torch_fn"][1].startswith("function."):
            # Only `F.embedding` does not even begin as its op does.
            positional = positional[1:2] if op.name == "embedding" else positional[:1]
    given = named | dict(zip(named_arguments(op.calls[0]), positional, strict=False))
    # What ATen calls `self` is `input` in Python.
    given |= {"self": given["input"]} if "input" in given else {}
    pairs = zip(op.tensors, op.tensor_names, strict=True)
    return {name: given[in_schema] for name, in_schema in pairs if in_schema in given}


def _plain(arguments: list[ast.expr]) -> list[ast.expr]:
    return [] if any(isinstance(each, ast.Starred) for each in arguments) else list(arguments)


def _result_is_all_that_counts(expression: ast.expr, file: SourceFile) -> bool:
    """Whether nothing can read the tensor that an in-place op has written to by its old name."""
    statement = file.parents[expression]
    if isinstance(statement, ast.Expr) or not isinstance(expression, ast.Call):
        return False
    receiver = getattr(expression.func, "value", expression.func)
    written = expression.args[0] if expression.args else receiver
    if isinstance(written, ast.Call | ast.BinOp) or isinstance(statement, ast.Return):
        return True
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return is_dotted_name(written) and ast.unparse(written) in map(ast.unparse, targets)


# Build the expressions of a fix, and spell them for the file that they go to.


_FUNCTIONAL = "torch.nn.functional"


def parsed(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def replaced(node: ast.AST, change: Callable[[ast.AST], ast.AST | None]) -> ast.AST:
    """A copy of the tree, in which each node for which `change` has another is that one."""

    def changed(value: object) -> object:
        if isinstance(value, list):
            return [changed(each) for each in value]
        return replaced(value, change) if isinstance(value, ast.AST) else value

    if new := change(node):
        return new
    result = copy.copy(node)
    vars(result).update({name: changed(value) for name, value in ast.iter_fields(node)})
    return result


def filled_in(expression: str, arguments: Mapping[str, ast.AST]) -> ast.AST:
    return replaced(
        parsed(expression),
        lambda node: arguments.get(node.id) if isinstance(node, ast.Name) else None,
    )


def spelled_for(file: SourceFile | None, code: str) -> str:
    """`F` may be something else there, such as the number of features. None is any file."""
    is_free = file and file.imports.get("F", _FUNCTIONAL) == _FUNCTIONAL and not file.assigns("F")
    return code if is_free else re.sub(r"(?<![\w.])F\.", f"{_FUNCTIONAL}.", code)


def imports_for(file: SourceFile | None, codes: list[str]) -> Iterator[str]:
    for name, statement in {"torch": "import torch", "F": f"import {_FUNCTIONAL} as F"}.items():
        is_there = file and (name in file.imports or file.assigns(name))
        if not is_there and any(re.search(rf"\b{name}\.", code) for code in codes):
            yield statement
