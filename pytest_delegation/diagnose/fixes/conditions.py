"""Tell apart the calls of one line or layer, where they need different code."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from ..ops import Op
from .runs import Runs
from .source import WrittenCall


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


def conditions_at(call: WrittenCall, runs: Runs) -> dict[Op, str] | None:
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
