"""Write edits down as code for the user's own files."""

import ast
import textwrap
from collections import Counter
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from ...core.result import Proposal
from ...execute.graphs.sources import Frame, frame_of, place_of, users_site
from ..code import names_in
from ..ops import attribute_of
from .edits import Edit, parameters_of, used_tensors
from .installed import is_installed
from .source import (
    SourceFile,
    WrittenCall,
    filled_in,
    imports_for,
    is_dotted_name,
    parsed,
    replaced,
    spelled_for,
)

_BINDS_TIGHTLY = (ast.Attribute, ast.BinOp, ast.Subscript, ast.UnaryOp)
_WHERE_IT_IS_BUILT = 'Put this where you build the model, with its name in place of "model"'


class Pastes:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._names: dict[tuple[str, str], str] = {}

    def of(self, edits: Sequence[Edit]) -> list[Proposal]:
        groups: dict[object, list[Edit]] = {}
        for edit in sorted(edits, key=lambda edit: edit.ops[0].result):
            groups.setdefault(_shared_by(edit, edits), []).append(edit)
        return [self._pasted(group) for group in groups.values()]

    def _pasted(self, edits: list[Edit]) -> Proposal:
        if edits[0].method:
            return self._as_copied_methods(edits)
        if edits[0].call:
            return self._in_lines(edits)
        return self._as_layer(edits) if edits[0].layer else self._as_function(edits)

    def _name(self, name: str, code: str, file: SourceFile | None = None) -> str:
        """The name itself, or with a number if other code or an earlier fix has it already."""
        names = (name if n == 1 else f"{name}_{n}" for n in count(1))
        free = (
            n for n in names if n not in self._names.values() and not (file and file.assigns(n))
        )
        return self._names.setdefault((name, code), next(free))

    def _in_lines(self, edits: list[Edit]) -> Proposal:
        file = next(edit.call.file for edit in edits if edit.call)
        changes, definitions = self._changes(edits, file)
        before, after = _edited_lines(file, changes)
        needed = [*imports_for(file, [after, *definitions]), *definitions]
        return self._paste(edits, after, needed, replaces=before)

    def _changes(
        self, edits: list[Edit], goes_to: SourceFile | None
    ) -> tuple[dict[ast.AST, ast.AST], list[str]]:
        """What takes the place of each outermost call, and the definitions that it needs."""
        calls = {edit.call.expression: edit.call for edit in edits if edit.call}
        definitions = [each for edit in edits for each in edit.code.definitions]

        def rewritten(node: ast.AST) -> ast.AST | None:
            if not isinstance(node, ast.expr) or (call := calls.get(node)) is None:
                return None
            own = [edit for edit in edits if edit.call and edit.call.expression is node]
            arguments = parameters_of(call) if own[0].condition else call.arguments
            expression, function = self._in_place_of(call, own, goes_to)
            definitions.extend(function)
            used = arguments.keys() & names_in(expression)
            filled = {name: replaced(arguments[name], rewritten) for name in sorted(used)}
            return filled_in(spelled_for(goes_to, expression), filled)

        changes: dict[ast.AST, ast.AST] = {
            node: replaced(node, rewritten)
            for node, call in calls.items()
            if calls.keys().isdisjoint(call.file.ancestors(node))
        }
        return changes, [spelled_for(goes_to, each) for each in definitions]

    def _in_place_of(
        self, call: WrittenCall, edits: list[Edit], goes_to: SourceFile | None
    ) -> tuple[str, list[str]]:
        """An expression in the call's arguments, and the function that it may need."""
        code, op = edits[0].code, edits[0].ops[0]
        if edits[0].condition:
            parameters = parameters_of(call)
            named = {id(part): ast.Name(name) for name, part in parameters.items()}
            as_written = replaced(call.expression, lambda node: named.get(id(node)))
            if method := edits[0].method:
                as_written = method.spelled_in_full(as_written)
            branches = {str(edit.condition): edit.code.expression for edit in edits}
            body = _choice(branches, ast.unparse(as_written))
            name, names = f"{op.name.strip('_')}_rewritten", list(parameters)
        else:
            uses, names = Counter(names_in(code.expression)), used_tensors(code, op)
            if all(uses[name] == 1 or is_dotted_name(call.arguments[name]) for name in names):
                return code.expression, []
            # A function keeps the argument from being computed twice.
            name, body = code.name, f"return {code.expression}"
        head = f"{self._name(name, f'{names} {body}', goes_to)}({', '.join(names)})"
        return head, [f"def {head}:\n{_indented(body)}"]

    def _as_copied_methods(self, edits: list[Edit]) -> Proposal:
        changes, definitions = self._changes(edits, None)
        methods = {edit.method.definition: edit.method for edit in edits if edit.method}
        copies = [method.copied(changes.get) for method in methods.values()]
        kind = next(iter(methods.values())).kind.__name__
        body = "\n\n".join(source for source, _ in copies)
        paths = [path for method in methods.values() for path in method.paths]
        imports = [each for _, needed in copies for each in needed]
        return self._subclass(edits, f"Mended{kind}", kind, body, paths, [*imports, *definitions])

    def _as_layer(self, edits: list[Edit]) -> Proposal:
        first, layer = edits[0], edits[0].layer
        assert layer is not None
        held = {name: attribute_of(layer, x, "self") for name, x in first.ops[0].tensors.items()}
        filled = {name: parsed(text) for name, text in held.items() if text}
        codes = [ast.unparse(filled_in(edit.code.expression, filled)) for edit in edits]
        passed = [name for name in used_tensors(first.code, first.ops[0]) if not held[name]]
        name, body = first.code.name.title().replace("_", ""), f"return {codes[0]}"
        if first.condition:
            branches = {str(edit.condition): code for edit, code in zip(edits, codes, strict=True)}
            name, body = f"Mended{layer.class_name}", _choice(branches, "super().forward(x)")
        method = f"def forward(self, {', '.join(passed)}):\n{_indented(body)}"
        paths = [edit.layer.path for edit in edits if edit.layer]
        definitions = [each for edit in edits for each in edit.code.definitions]
        base = f"torch.nn.{layer.class_name}"
        return self._subclass(edits, name, base, method, paths, definitions)

    def _subclass(
        self, edits: list[Edit], name: str, base: str, body: str, paths: list[str], needs: list[str]
    ) -> Proposal:
        name = self._name(name, f"{base} {body}")
        lines = [
            f"class {name}({base}):",
            _indented(spelled_for(None, body)),
            "",
            *(f"model.get_submodule({each!r}).__class__ = {name}" for each in dict.fromkeys(paths)),
        ]
        return self._anywhere(edits, "\n".join(lines), needs, _WHERE_IT_IS_BUILT)

    def _as_function(self, edits: list[Edit]) -> Proposal:
        code, op = edits[0].code, edits[0].ops[0]
        name, names = self._name(code.name, code.expression), used_tensors(code, op)
        function = f"def {name}({', '.join(names)}):\n    return {code.expression}"
        goes = f"Call this in place of {op.name.strip('_')}"
        goes += f", for a tensor of shape {op.shape}" if op.tensors else ""
        if op.writes_in_place:
            goes += ". It writes nothing in place, so use its result wherever the tensor is read"
        if (frame := frame_of(op.result)) and is_installed(frame.file):
            goes = f"That code is in an installed package, so copy it to a file of yours. {goes}"
        return self._anywhere(edits, spelled_for(None, function), [*code.definitions], goes)

    def _anywhere(self, edits: list[Edit], code: str, needs: list[str], goes: str) -> Proposal:
        needs = [spelled_for(None, each) for each in needs]
        return self._paste(edits, code, [*imports_for(None, [code, *needs]), *needs], goes=goes)

    def _paste(
        self,
        edits: list[Edit],
        code: str,
        definitions: list[str],
        *,
        replaces: str | None = None,
        goes: str | None = None,
    ) -> Proposal:
        place = place_of(edits[0].ops[0].result, self._root)
        summary = ", and ".join(dict.fromkeys(edit.code.summary for edit in edits))
        needed, source = tuple(dict.fromkeys(definitions)), place.source
        if call := edits[0].call:
            source = users_site([Frame(call.file.path, call.expression.lineno)], self._root).source
        return Proposal(
            kind="rewrite",
            strategy="rewrite",
            summary=summary,
            code=code,
            replaces=replaces,
            goes=goes,
            definitions=needed,
            module=place.module,
            source=source,
        )


def _shared_by(edit: Edit, edits: Sequence[Edit]) -> object:
    """Equal for the edits that are pasted as one: those whose lines overlap, or of one class."""
    if edit.method:
        return edit.method.kind
    if call := edit.call:
        in_file = (each.call for each in edits if each.call and each.call.file is call.file)
        joined = {n for each in in_file for n in _lines(each.expression)[1:]}
        return call.file, max(n for n in range(call.expression.lineno + 1) if n not in joined)
    if layer := edit.layer:
        return layer.paths if edit.condition else (edit.code, layer.class_name)
    return edit


def _choice(branches: dict[str, str], otherwise: str) -> str:
    lines = [f"if {condition}:\n    return {code}" for condition, code in branches.items()]
    return "\n".join([*lines, f"return {otherwise}"])


def _indented(code: str) -> str:
    return textwrap.indent(code, "    ")


def _lines(expression: ast.expr) -> range:
    return range(expression.lineno, (expression.end_lineno or 0) + 1)


def _edited_lines(file: SourceFile, changes: dict[ast.AST, ast.AST]) -> tuple[str, str]:
    """The lines that hold the expressions, before and after. The rest of them is left alone."""
    # The columns in Python's syntax tree count bytes, not characters.
    lines = [line.encode() for line in file.lines]
    written = [each for each in changes if isinstance(each, ast.expr)]
    first = min(each.lineno for each in written) - 1
    last = max(_lines(each)[-1] for each in written)

    def offset(number: int | None, column: int | None) -> int:
        return sum(map(len, lines[first : (number or 0) - 1])) + (column or 0)

    before = text = b"".join(lines[first:last])
    for old in sorted(written, key=lambda each: (each.lineno, each.col_offset), reverse=True):
        new = ast.unparse(changes[old])
        is_loose = isinstance(changes[old], ast.BinOp | ast.UnaryOp)
        new = f"({new})" if is_loose and isinstance(file.parents[old], _BINDS_TIGHTLY) else new
        start, end = offset(old.lineno, old.col_offset), offset(old.end_lineno, old.end_col_offset)
        text = text[:start] + new.encode() + text[end:]
    return _dedented(before), _dedented(text)


def _dedented(lines: bytes) -> str:
    return textwrap.dedent(lines.decode()).rstrip()
