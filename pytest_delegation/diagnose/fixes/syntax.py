"""Build the expressions of a fix, and spell them for the file that they go to."""

import ast
import copy
import re
from collections.abc import Callable, Iterator, Mapping

from .source import SourceFile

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
