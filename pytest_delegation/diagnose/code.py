"""The code of a fix is text. The very text that the user is shown is what a trial runs."""

import ast
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ..upstream.blame import call_out


def run_code(code: Iterable[str], **names: Any) -> dict[str, Any]:
    """Run the pieces in one namespace, as they will be in the user's file, and return that."""
    namespace = {"torch": torch, **names}
    call_out(exec, "\n".join(code), namespace)
    return namespace


def names_in(code: str) -> list[str]:
    return [node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)]


def definitions_for(code: str, source_of: Callable[[str], str | None]) -> Iterator[str]:
    """The source of each name that the code uses, after the sources that this one needs."""
    for name in dict.fromkeys(names_in(code)):
        if source := source_of(name):
            yield from definitions_for(source, source_of)
            yield source
