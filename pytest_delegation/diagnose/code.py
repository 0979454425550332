"""The code of a fix is text. The very text that the user is shown is what a trial runs."""

import ast
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch

from ..upstream.blame import call_out

_WIDTH = 88


@dataclass(frozen=True, kw_only=True)
class ScriptStep:
    """A change as an export script makes it."""

    # What `code` works on: the values or the strides of `inputs`, `module` in any form or as a
    # graph, or `quantizer`.
    changes: Literal["inputs", "layout", "module", "graph", "quantizer"]
    summary: str
    code: str
    # What it needs besides the functions of `graph_passes.py`.
    definitions: tuple[str, ...] = ()
    # What the firmware has to know, if the step changes what the model takes or returns.
    interface: str | None = None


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


def export_call(module: str, *, strict: bool) -> str:
    """How a fix or a script gets the graph of the variable `module`."""
    return f"exported({module}, inputs{'' if strict else ', strict=False'})"


def graph_passes_for(code: str) -> tuple[str, ...]:
    return standalone_code(Path(__file__).with_name("graph_passes.py"), code)


def standalone_code(file: Path, code: str) -> tuple[str, ...]:
    """The imports and the definitions of the file that the code needs."""
    return tuple(dict.fromkeys(definitions_for(code, _definitions_in(file).get)))


@cache
def _definitions_in(file: Path) -> dict[str, str]:
    """The file is read and not imported, since a run from the cache never needs torchao."""
    text, sources = file.read_text(encoding="utf-8"), {}
    for node in ast.parse(text).body:
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        source = _without_types("\n".join(text.splitlines()[first - 1 : node.end_lineno]))
        if isinstance(node, ast.Import | ast.ImportFrom):
            sources[node.names[0].asname or node.names[0].name] = source
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            sources[node.name] = source
    return sources


def _without_types(source: str) -> str:
    """Annotations would only lengthen what the user has to read."""
    source = re.sub(r"  # type: .*| -> \w+(?=:$)", "", source, flags=re.M)
    kinds = r"(Any|bool|float|int|str|(dict|list)\[[\w\[\], ]*?\])"
    source = re.sub(rf"(?<=\w): {kinds} = (?=.*\):$)", "=", source, flags=re.M)
    return re.sub(rf"(?<=\w): {kinds}(?=[,)]| =)", "", source).strip()


def imports_first(source: str) -> tuple[bool, bool, str]:
    """A key to sort definitions by. Those that are no imports keep their order."""
    is_import = source.startswith(("import ", "from "))
    return not is_import, source.startswith("from "), source if is_import else ""


def comment(text: str) -> list[str]:
    """The lines of a comment. The text may be the user's, and so hold any character."""
    printable = "".join(each if each.isprintable() else " " for each in text)
    margin = " " * (len(text) - len(text.lstrip(" ")))
    lines = textwrap.wrap(
        printable, _WIDTH, subsequent_indent=margin, break_long_words=False, break_on_hyphens=False
    )
    return [f"# {line}" for line in lines] or ["#"]
