"""A copy of an installed package's method, for a subclass in the user's own files."""

import ast
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from ..code import names_in
from .source import WrittenCall, parsed, replaced


def is_installed(path: str) -> bool:
    """Whether an installer has put the file there, and would undo an edit."""
    has_record = any(any(folder.glob("*.dist-info")) for folder in Path(path).parents)
    return has_record or bool(re.search(r"/(site|dist)-packages/", path))


@dataclass(frozen=True)
class InstalledMethod:
    # The class and the paths of the modules that run it.
    kind: type[nn.Module]
    paths: tuple[str, ...]
    definition: ast.FunctionDef
    # The class that it is written in, which may be a base of `kind`.
    written_in: str

    @property
    def _function(self) -> Callable[..., object]:
        return getattr(self.kind, self.definition.name)  # type: ignore[no-any-return]

    def copied(self, change: Callable[[ast.AST], ast.AST | None]) -> tuple[str, list[str]]:
        """The method's source with the changes, and the imports that it needs in another file."""
        copy = self.spelled_in_full(replaced(self.definition, change))
        assert isinstance(copy, ast.FunctionDef)
        copy.returns = None
        copy.body = copy.body[1:] if ast.get_docstring(copy) else copy.body
        source, module = ast.unparse(copy), self._function.__module__
        needed = (name for name in names_in(source) if name != "torch" and self._global(name))
        imports = [_import_of(module, name) for name in needed]
        return source, [_import_of(self.kind.__module__, self.kind.__name__), *imports]

    def spelled_in_full(self, tree: ast.AST) -> ast.AST:
        """Without annotations, and without what means something else outside its class or file."""

        def in_full(node: ast.AST) -> ast.AST | None:
            if isinstance(node, ast.arg):
                return ast.arg(node.arg)
            if isinstance(node, ast.Call) and ast.unparse(node) == "super()":
                return parsed(f"super({self.written_in}, self)")
            if isinstance(node, ast.Name) and self._global(node.id):
                value = self._function.__globals__[node.id]
                if inspect.ismodule(value) and value.__name__.partition(".")[0] == "torch":
                    return parsed(value.__name__)
            return None

        return replaced(tree, in_full)

    def _global(self, name: str) -> bool:
        code = self._function.__code__
        is_local = name in (*code.co_varnames, *code.co_cellvars)
        return name in self._function.__globals__ and not is_local


def _import_of(module: str, name: str) -> str:
    return f"from {module} import {name}"


def installed_method(call: WrittenCall, model: nn.Module) -> InstalledMethod | None:
    """None unless a subclass with a copy of the method changes every run of the call."""
    definition = call.file.around(call.expression, ast.FunctionDef)
    written_in = call.file.around(call.expression, ast.ClassDef)
    paths = tuple(dict.fromkeys(run.owner for run in call.runs if run.owner is not None))
    if not (definition and written_in and paths) or any(run.owner is None for run in call.runs):
        return None
    kind, *others = {type(model.get_submodule(path)) for path in paths}
    is_importable = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    code = getattr(getattr(kind, definition.name, None), "__code__", None)
    if others or not is_importable or code is not call.runs[0].code or definition.decorator_list:
        return None
    # Python puts the class's name into a private one.
    has_private_name = re.search(r"\.__\w*[^\W_]\b", ast.unparse(definition))
    return None if has_private_name else InstalledMethod(kind, paths, definition, written_in.name)
