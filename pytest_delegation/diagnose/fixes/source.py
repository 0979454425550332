"""Find the expression in the user's source that made an op, and those of its arguments."""

import ast
import linecache
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property

from torch import nn

from ...graphs.exported import called_op, named_arguments
from ...graphs.sources import Frame, called_function, frame_of
from ..ops import Op
from .layers import Layer, attribute_of, is_whole_layer, layer_of

_USUAL_MODULES = {"torch", "nn", "F"}
_BRANCHES = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.GeneratorExp, ast.ListComp, ast.DictComp)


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
        """The expressions that Python ascribes to the frame's line, in the order they run."""
        if frame.text and frame.text.strip() != linecache.getline(self.path, frame.number).strip():
            return []
        expressions = (node for node in self.parents if isinstance(node, ast.expr))
        found = [node for node in expressions if frame.number in _lines_of(node)]
        return sorted(found, key=_order_of_running)

    def ancestors(self, node: ast.AST) -> list[ast.AST]:
        parent = self.parents.get(node)
        return [parent, *self.ancestors(parent)] if parent else []

    def is_run_once(self, expression: ast.expr) -> bool:
        """Whether the expression runs exactly once each time that its statement does."""
        return not any(isinstance(node, _BRANCHES) for node in self.ancestors(expression))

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
    return (node.lineno,) if isinstance(node, ast.BinOp | ast.Subscript | ast.UnaryOp) else ()


def _order_of_running(node: ast.expr) -> tuple[int | None, ...]:
    return node.end_lineno, node.end_col_offset, -node.lineno, -node.col_offset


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


class WrittenCalls:
    def __init__(self, ops: Sequence[Op], model: nn.Module) -> None:
        self._ops = ops
        self._model = model
        self._frames = {op: frame_of(op.result) for op in ops}
        self.file = cache(SourceFile)

    def of(self, op: Op) -> WrittenCall | None:
        """The call that made the op, or None if editing it might not do what was tried."""
        frame = self._frames[op]
        if frame is None or (expression := self._expression(op)) is None:
            return None
        file = self.file(frame.file)
        at_line = (each for each in self._ops if self._frames[each] == frame)
        ops = tuple(each for each in at_line if self._expression(each) is expression)
        if _writes_in_place(op) and not _result_is_all_that_counts(expression, file):
            return None
        if (layer := layer_of(op)) is None:
            return WrittenCall(file, expression, _function_arguments(op, expression, file), ops)
        if not all(is_whole_layer(each, self._ops) for each in ops) or self._calls_others(ops):
            return None
        assert isinstance(expression, ast.Call)
        return WrittenCall(file, expression, _layer_arguments(op, layer, expression), ops)

    def _expression(self, op: Op) -> ast.expr | None:
        frame = self._frames[op]
        assert frame is not None
        file, name = self.file(frame.file), _name(op)
        candidates = [each for each in file.expressions_at(frame) if name in _names(each)]
        if len(candidates) < 2:
            return next(iter(candidates), None)
        alike = [each for each in self._ops if (self._frames[each], _name(each)) == (frame, name)]
        if len(alike) % len(candidates) or not all(map(file.is_run_once, candidates)):
            return None
        return candidates[alike.index(op) % len(candidates)]

    def _calls_others(self, ops: Sequence[Op]) -> bool:
        """Whether the line also calls layers that left no op, as `nn.Identity` does."""
        modules = dict(self._model.named_modules(remove_duplicate=False))
        layers = [layer for op in ops if (layer := layer_of(op))]
        known = [modules.get(layer.path) for layer in layers]
        forward = getattr(type(modules.get(layers[0].caller)), "forward", None)
        callers = [path for path, module in modules.items() if type(module).forward is forward]
        called = [modules.get(f"{path}.{_attribute(layers[0])}".lstrip(".")) for path in callers]
        return not called or any(module not in known for module in called)


def _attribute(layer: Layer) -> str:
    return layer.path.removeprefix(layer.caller).lstrip(".")


def _name(op: Op) -> str:
    layer = layer_of(op)
    return f"self.{_attribute(layer)}" if layer else called_function(op.result)


def _names(expression: ast.expr) -> tuple[str, ...]:
    """The names of the ops that it could have made."""
    if isinstance(expression, ast.BinOp):
        return _OPERATORS.get(type(expression.op), ())
    if isinstance(expression, ast.UnaryOp):
        return ("neg",) if isinstance(expression.op, ast.USub) else ()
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
    if isinstance(expression, ast.Subscript):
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
            positional = positional[:1]
    given = named | dict(zip(named_arguments(op.calls[0]), positional, strict=False))
    # What ATen calls `self` is `input` in Python.
    given |= {"self": given["input"]} if "input" in given else {}
    pairs = zip(op.tensors, op.tensor_names, strict=True)
    return {name: given[in_schema] for name, in_schema in pairs if in_schema in given}


def _plain(arguments: list[ast.expr]) -> list[ast.expr]:
    return [] if any(isinstance(each, ast.Starred) for each in arguments) else list(arguments)


def _writes_in_place(op: Op) -> bool:
    return called_op(op.result).rpartition(".")[0].endswith("_")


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
