"""The user's source files, as far as a fix needs to read them."""

import ast
import linecache
from contextlib import suppress
from functools import cached_property

from ...graphs.sources import Frame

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
        """Those that Python ascribes to the frame's line, in the order in which they are run."""
        if frame.text and frame.text.strip() != linecache.getline(self.path, frame.number).strip():
            return []
        expressions = (node for node in self.parents if isinstance(node, ast.expr))
        found = [node for node in expressions if frame.number in _lines_of(node)]
        return sorted(found, key=_order_of_running)

    def ancestors(self, node: ast.AST) -> list[ast.AST]:
        parent = self.parents.get(node)
        return [parent, *self.ancestors(parent)] if parent else []

    def is_run_once(self, expression: ast.expr) -> bool:
        """Whenever its statement is."""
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
