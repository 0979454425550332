"""A rewrite at one place in the user's model, with all the ops that pasting it there changes."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from ..code import names_in
from ..ops import Layer, Op, attribute_of, is_whole_layer, layer_of
from ..rewrites.registry import REWRITES, Rewrite, RewriteCode
from .installed import InstalledMethod, installed_method, is_installed
from .source import WrittenCall, WrittenCalls
from .tracing import Tracer


@dataclass(frozen=True)
class Edit:
    code: RewriteCode
    ops: tuple[Op, ...]
    # What the code takes the place of. With neither, the user has to find the op.
    call: WrittenCall | None = field(default=None, compare=False)
    layer: Layer | None = field(default=None, compare=False)
    # If the code suits only some calls of that line or layer, the test for those.
    condition: str | None = None
    # Set if the call is in a package that is not the user's to edit.
    method: InstalledMethod | None = field(default=None, compare=False)


def used_tensors(code: RewriteCode, op: Op) -> list[str]:
    return [name for name in op.tensors if name in names_in(code.expression)]


class Edits:
    def __init__(self, ops: Sequence[Op], model: nn.Module, runs: Tracer) -> None:
        self._ops = ops
        self._model = model
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._runs = runs
        self._is_installed = cache(is_installed)
        # Each rewrite of an op asks for the same call.
        self._call_of = cache(WrittenCalls(ops, model, runs).of)

    def of(self, op: Op, *, first: Sequence[Rewrite] = ()) -> Iterator[Edit]:
        """`first` are rewrites for the op's kind of fault, which go before the registered ones."""
        rewrites = (*first, *REWRITES)
        # A size that depends on the data cannot be written down.
        for rewrite in rewrites if op.has_known_shapes else ():
            if code := rewrite.code_for(op):
                unplaced = Edit(code, (op,))
                # A rewrite returns its result, which is of no use where nothing takes it.
                is_lost = op.writes_in_place and self._runs.relies_on_writing(op.name)
                placed = [] if is_lost else self._placed(rewrite, unplaced)
                yield min(placed, key=_effort, default=unplaced)

    def _placed(self, rewrite: Rewrite, edit: Edit) -> list[Edit]:
        found = self._at_the_call(rewrite, edit), self._in_the_layer(rewrite, edit)
        return [each for each in found if each]

    def _at_the_call(self, rewrite: Rewrite, edit: Edit) -> Edit | None:
        (op,) = edit.ops
        call = self._call_of(op)
        if call is None or not {*used_tensors(edit.code, op)} <= call.arguments.keys():
            return None
        edit = replace(edit, call=call)
        if self._is_installed(call.file.path):
            edit = replace(edit, method=installed_method(call, self._model))
            if edit.method is None:
                return None
        if _suits(rewrite, edit.code, call.ops):
            return replace(edit, ops=call.ops)
        # Each layer that a line calls can get code of its own.
        return None if layer_of(op) else _only_if(rewrite, edit, conditions_at(call, self._runs))

    def _in_the_layer(self, rewrite: Rewrite, edit: Edit) -> Edit | None:
        (op,) = edit.ops
        if (layer := layer_of(op)) is None:
            return None
        module = self._modules.get(layer.path)
        layer = replace(layer, also_at=tuple(p for p, m in self._modules.items() if m is module))
        ops = [e for e in self._ops if (own := layer_of(e)) and own.path in layer.paths]
        ops = [each for each in ops if each.name != "zeros"]
        if not all(is_whole_layer(each, self._ops) for each in ops):
            return None
        # The new `forward` takes these, and has to be called with nothing else.
        passed = [
            n for n in used_tensors(edit.code, op) if not attribute_of(layer, op.tensors[n], "")
        ]
        calls = self._runs.arguments.get(layer.path, set())
        if not {*passed} <= {"x", "hx"} or not calls <= {tuple(range(len(passed)))}:
            return None
        edit = replace(edit, layer=layer)
        if _suits(rewrite, edit.code, ops):
            return replace(edit, ops=tuple(ops))
        return _only_if(rewrite, edit, conditions(ops, ["x"], {})) if passed == ["x"] else None


def _suits(rewrite: Rewrite, code: RewriteCode, ops: Sequence[Op]) -> bool:
    return all(each.has_known_shapes and rewrite.code_for(each) == code for each in ops)


def _only_if(rewrite: Rewrite, edit: Edit, tests: Mapping[Op, str] | None) -> Edit | None:
    if tests is None:
        return None
    condition = tests[edit.ops[0]]
    ops = tuple(op for op, test in tests.items() if test == condition)
    return replace(edit, ops=ops, condition=condition) if _suits(rewrite, edit.code, ops) else None


def _effort(edit: Edit) -> tuple[bool, ...]:
    """A changed line is the least to paste and to read."""
    return edit.method is not None, edit.condition is not None, edit.call is None


# Tell apart the calls of one line or layer, where they need different code.


def parameters_of(call: WrittenCall) -> dict[str, ast.expr]:
    """What a function in the call's place has to be given: its tensors, and all that can vary."""
    parameters = dict(call.arguments)
    for part in _parts(call.expression):
        if part not in parameters.values() and _can_vary(part):
            parent = call.file.parents[part]
            name = getattr(parent, "arg", None) or getattr(part, "id", None) or "value"
            while name in (*parameters, "torch", "F", "weight", "other"):
                name += "_"
            parameters[name] = part
    return parameters


def _parts(node: ast.AST | None) -> Iterator[ast.expr]:
    if isinstance(node, ast.Call):
        yield from (*node.args, *(each.value for each in node.keywords))
    elif isinstance(node, ast.BinOp):
        yield from (node.left, node.right)
    elif isinstance(node, ast.Subscript):
        for each in node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]:
            bounds = (each.lower, each.upper, each.step) if isinstance(each, ast.Slice) else [each]
            yield from filter(None, bounds)


def _can_vary(part: ast.expr) -> bool:
    return any(isinstance(node, ast.Name) for node in ast.walk(part))


def conditions_at(call: WrittenCall, runs: Tracer) -> dict[Op, str] | None:
    """For each op of a function's call, a test on `parameters_of` that holds for it."""
    others = {n: part for n, part in parameters_of(call).items() if n not in call.arguments}
    if any(isinstance(part, ast.Starred) for part in others.values()):
        return None
    columns = {}
    if others:
        found = runs.of(call.file.path, (call.expression,), tuple(others.values()))
        rows = [run.values for run in found if run.values is not None]
        if not len(rows) == len(found) == len(call.ops) or not _is_plain(rows):
            return None
        columns = dict(zip(others, zip(*rows, strict=True), strict=True))
    return conditions(call.ops, [*call.arguments], columns)


def conditions(
    ops: Sequence[Op], tensors: Sequence[str], arguments: Mapping[str, Sequence[Any]]
) -> dict[Op, str] | None:
    """Each test names what differs among the ops. None if nothing does that can be written down."""
    columns = {name: [*map(_written, each)] for name, each in arguments.items()}
    for name in tensors:
        nodes = [op.tensors.get(name) for op in ops]
        if all(isinstance(node, Node) and torch.is_tensor(node.meta["val"]) for node in nodes):
            shapes = [tuple(node.meta["val"].shape) for node in nodes if node]
            first = _first_difference(shapes)
            if not all(_is_plain(shape[first:]) for shape in shapes):
                # To compare a dynamic size would fix it.
                return None
            columns[f"{name}.shape{f'[{first}:]' * bool(first)}"] = [
                _written(shape[first:]) for shape in shapes
            ]
    differing = {name: column for name, column in columns.items() if len(set(column)) > 1}
    tests = (
        " and ".join(f"{name} == {column[n]}" for name, column in differing.items())
        for n in range(len(ops))
    )
    return dict(zip(ops, tests, strict=True)) if differing else None


def _first_difference(shapes: Sequence[tuple[Any, ...]]) -> int:
    if len({len(shape) for shape in shapes}) > 1:
        return 0
    sizes = enumerate(zip(*shapes, strict=True))
    return next((dim for dim, each in sizes if len(set(map(str, each))) > 1), len(shapes[0]))


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _written(value: Any) -> str:
    return repr(tuple(value) if isinstance(value, tuple) else value)
