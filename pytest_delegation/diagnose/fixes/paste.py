"""Write edits down as code for the user's own files."""

import ast
import copy
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...graphs.sources import place_of
from ..rewrites.registry import names_in
from .edits import Edit, used_tensors
from .layers import attribute_of
from .source import SourceFile, is_dotted_name

_FUNCTIONAL = "torch.nn.functional"
_BINDS_TIGHTLY = (ast.Attribute, ast.BinOp, ast.Subscript, ast.UnaryOp)


@dataclass(frozen=True)
class Paste:
    summary: str
    code: str
    replaces: str | None
    definitions: tuple[str, ...]
    module: str | None
    source: str | None


class Pastes:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._names: dict[tuple[str, str], str] = {}

    def of(self, edits: Sequence[Edit]) -> list[Paste]:
        groups: dict[object, list[Edit]] = {}
        for edit in sorted(edits, key=lambda edit: edit.ops[0].result):
            groups.setdefault(_shared_by(edit, edits), []).append(edit)
        return [
            self._in_lines(group) if group[0].call else self._apart(group)
            for group in groups.values()
        ]

    def _name(self, name: str, code: str) -> str:
        """The name itself, or with a number if other code has it already."""
        earlier = sum(each == name for each, _ in self._names)
        return self._names.setdefault((name, code), f"{name}_{earlier + 1}" if earlier else name)

    def _in_lines(self, edits: list[Edit]) -> Paste:
        calls: dict[ast.AST, Edit] = {edit.call.expression: edit for edit in edits if edit.call}
        file = next(edit.call.file for edit in edits if edit.call)
        definitions = [each for edit in edits for each in edit.code.definitions]

        def rewritten(node: ast.AST) -> ast.AST:
            if (edit := calls.get(node)) is None or edit.call is None:
                return _with_children(node, rewritten)
            arguments, expression = edit.call.arguments, edit.code.expression
            names = used_tensors(edit.code, edit.ops[0])
            uses = Counter(names_in(expression))
            if any(uses[name] > 1 and not is_dotted_name(arguments[name]) for name in names):
                # A helper function keeps the argument from being computed twice.
                call = f"{self._name(edit.code.name, expression)}({', '.join(names)})"
                definitions.append(f"def {call}:\n    return {expression}")
                expression = call
            filled = {name: rewritten(arguments[name]) for name in names}
            return _filled_in(_spelled_for(file, expression), filled)

        written = [edit.call.expression for edit in edits if edit.call]
        outermost = [each for each in written if calls.keys().isdisjoint(file.ancestors(each))]
        before, after = _edited_lines(file, {each: rewritten(each) for each in outermost})
        needed = [_spelled_for(file, each) for each in definitions]
        return self._paste(edits, after, before, [*_imports(file, [after, *needed]), *needed])

    def _apart(self, edits: list[Edit]) -> Paste:
        code, op, layer = edits[0].code, edits[0].ops[0], edits[0].layer
        names = used_tensors(code, op)
        name = self._name(code.name, f"{layer and layer.class_name} {code.expression}")
        if layer is None:
            lines = [
                f"# Call this in place of {op.name.strip('_')}.",
                f"def {name}({', '.join(names)}):",
                f"    return {code.expression}",
            ]
        else:
            held = {name: attribute_of(layer, op.tensors[name], "self") for name in names}
            filled = {n: ast.parse(text, mode="eval").body for n, text in held.items() if text}
            name = name.title().replace("_", "")
            paths = [edit.layer.path for edit in edits if edit.layer]
            lines = [
                f"class {name}(torch.nn.{layer.class_name}):",
                f"    def forward(self, {', '.join(n for n in names if not held[n])}):",
                f"        return {ast.unparse(_filled_in(code.expression, filled))}",
                "",
                *(f"model.get_submodule({path!r}).__class__ = {name}" for path in paths),
            ]
        imports = _imports(None, [*lines, *code.definitions])
        return self._paste(edits, "\n".join(lines), None, [*imports, *code.definitions])

    def _paste(
        self, edits: list[Edit], code: str, replaces: str | None, definitions: list[str]
    ) -> Paste:
        place = place_of(edits[0].ops[0].result, self._root)
        summary = ", and ".join(dict.fromkeys(edit.code.summary for edit in edits))
        needed = tuple(dict.fromkeys(definitions))
        return Paste(summary, code, replaces, needed, place.module, place.source)


def _shared_by(edit: Edit, edits: Sequence[Edit]) -> object:
    """Equal for the edits that are pasted as one: those whose lines overlap, or of one class."""
    if call := edit.call:
        in_file = (each.call for each in edits if each.call and each.call.file is call.file)
        joined = {n for each in in_file for n in _lines(each.expression)[1:]}
        return call.file, max(n for n in range(call.expression.lineno + 1) if n not in joined)
    return (edit.code, edit.layer.class_name) if edit.layer else edit


def _lines(expression: ast.expr) -> range:
    return range(expression.lineno, (expression.end_lineno or 0) + 1)


def _with_children(node: ast.AST, change: Callable[[ast.AST], ast.AST]) -> ast.AST:
    def changed(value: object) -> object:
        if isinstance(value, list):
            return [changed(each) for each in value]
        return change(value) if isinstance(value, ast.AST) else value

    result = copy.copy(node)
    vars(result).update({name: changed(value) for name, value in ast.iter_fields(node)})
    return result


def _filled_in(expression: str, arguments: Mapping[str, ast.AST]) -> ast.AST:
    def fill(node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Name):
            return arguments.get(node.id, node)
        return _with_children(node, fill)

    return fill(ast.parse(expression, mode="eval").body)


def _edited_lines(file: SourceFile, changes: dict[ast.expr, ast.AST]) -> tuple[str, str]:
    """The lines that hold the expressions, before and after. The rest of them is left alone."""
    # The columns in Python's syntax tree count bytes, not characters.
    lines = [line.encode() for line in file.lines]
    first = min(each.lineno for each in changes) - 1
    last = max(_lines(each)[-1] for each in changes)

    def offset(number: int | None, column: int | None) -> int:
        return sum(map(len, lines[first : (number or 0) - 1])) + (column or 0)

    before = text = b"".join(lines[first:last])
    for old in sorted(changes, key=lambda each: (each.lineno, each.col_offset), reverse=True):
        new = ast.unparse(changes[old])
        is_loose = isinstance(changes[old], ast.BinOp | ast.UnaryOp)
        new = f"({new})" if is_loose and isinstance(file.parents[old], _BINDS_TIGHTLY) else new
        start, end = offset(old.lineno, old.col_offset), offset(old.end_lineno, old.end_col_offset)
        text = text[:start] + new.encode() + text[end:]
    return _dedented(before), _dedented(text)


def _dedented(lines: bytes) -> str:
    return textwrap.dedent(lines.decode()).rstrip()


def _spelled_for(file: SourceFile, code: str) -> str:
    """`F` may be something else there, such as the number of features."""
    is_free = file.imports.get("F", _FUNCTIONAL) == _FUNCTIONAL and not file.assigns("F")
    return code if is_free else re.sub(r"\bF\.", f"{_FUNCTIONAL}.", code)


def _imports(file: SourceFile | None, codes: list[str]) -> Iterator[str]:
    for name, statement in {"torch": "import torch", "F": f"import {_FUNCTIONAL} as F"}.items():
        is_there = file and (name in file.imports or file.assigns(name))
        if not is_there and any(re.search(rf"\b{name}\.", code) for code in codes):
            yield statement
