"""A bundle's C headers: the program, all that firmware must know to feed it, and its vectors."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch

from ...core.findings import ProgramTensor
from ...core.result import Result
from ...execute import pte
from ...execute.layouts import size_in_bytes, to_bytes
from ...execute.program import Program
from ..templating import template

_BYTES_PER_LINE = 16
_C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t"}


def main_method_of(program: Program) -> str:
    """The one that the plain macros describe: `forward`, or else the one with the most memory."""

    def rank(plan: Any) -> tuple[bool, bool, int]:
        return plan.name == "forward", bool(plan.inputs), sum(plan.non_const_buffer_sizes[1:])

    return str(max(pte.computing_plans(program.file.program), key=rank).name)


def header(program: Program, result: Result, name: str, example: Mapping[str, list[Any]]) -> str:
    """`example` has the inputs of each method as the program takes them, if they are known."""
    parsed, main = program.file.program, main_method_of(program)
    # The format leaves entry 0 unused.
    planned = {plan.name: plan.non_const_buffer_sizes[1:] for plan in pte.computing_plans(parsed)}
    # Names that differ only in what C cannot spell, or in case, are told apart by a number.
    spelled = [re.sub(r"[^A-Z0-9]", "_", each.name.upper()) for each in result.methods]
    prefixes = {"MODEL": main} | {
        f"MODEL_METHOD_{name}{f'_{n}' * (spelled.count(name) > 1)}": each.name
        for n, (name, each) in enumerate(zip(spelled, result.methods, strict=True))
    }
    sizes = {prefix: planned[method] for prefix, method in prefixes.items()}
    if main != "forward":
        # Firmware that goes by the plain macros may load any of the methods.
        sizes["MODEL"] = list(map(max, zip_longest(*planned.values(), fillvalue=0)))
    return template("report/bundle/model.h.jinja").render(
        # The name keeps no character that C would read.
        folder=name.encode("ascii", errors="backslashreplace").decode().replace("\\", "_"),
        main_method=_c_string(main),
        sha256=hashlib.sha256(program.pte).hexdigest(),
        size=len(program.pte),
        rows=_rows(program.pte),
        sides={
            f"{prefix}_{side}": list(map(_macros, tensors))
            for prefix, method in prefixes.items()
            for side, tensors in (
                ("INPUT", result.interface_of(method).program_inputs),
                ("OUTPUT", result.interface_of(method).program_outputs),
            )
        },
        states={
            prefix: _states(result, method, example[method])
            for prefix, method in prefixes.items()
            if method in example
        },
        planned=sizes,
        shared=[number - 1 for number in pte.shared_arenas(parsed)],
        memory=result.memory,
        firmware=result.firmware,
    )


def vectors_header(vectors: Sequence[Mapping[str, Any]], files: Mapping[str, bytes]) -> str:
    """`vectors` are those of the manifest, which name their `files`."""
    arrays = {
        name: {"name": f"model_{name.removesuffix('.bin')}", "size": len(data), "rows": _rows(data)}
        for name, data in files.items()
    }
    return template("report/bundle/vectors.h.jinja").render(
        vectors=[{**each, "method": _c_string(each["method"])} for each in vectors], arrays=arrays
    )


def _states(result: Result, method: str, inputs: Sequence[Any]) -> list[dict[str, Any]]:
    found = []
    for each in result.state:
        if (each.method or "forward") == method and each.takes:
            rows = _rows(to_bytes(inputs[each.input], each.takes.dim_order))
            found.append({"input": each.input, "output": each.program_output, "rows": rows})
    return found


def _rows(data: bytes) -> list[str]:
    rows = (data[at : at + _BYTES_PER_LINE] for at in range(0, len(data), _BYTES_PER_LINE))
    return [f"0x{row.hex(',').replace(',', ',0x')}," for row in rows]


def _c_string(text: str) -> str:
    escaped = re.sub(rb"\W", lambda byte: b"\\%03o" % byte[0][0], text.encode())
    return f'"{escaped.decode()}"'


def _macros(tensor: ProgramTensor | None) -> dict[str, Any] | None:
    if tensor is None:
        return None
    dtype = getattr(torch, tensor.dtype)
    count = int(torch.Size(tensor.shape).numel())
    macros: dict[str, Any] = {}
    if "int" in tensor.dtype or tensor.dtype in _C_TYPES:
        macros["TYPE"] = _C_TYPES.get(tensor.dtype, f"{tensor.dtype}_t")
    macros |= {"COUNT": count, "BYTES": size_in_bytes(tensor), "RANK": len(tensor.shape)}
    if tensor.shape:
        macros |= {"SHAPE": _braced(tensor.shape), "DIM_ORDER": _braced(tensor.dim_order)}
    if dtype.is_floating_point:
        macros |= {"SCALE": "1.0f", "ZERO_POINT": 0}
    elif tensor.scale is not None:
        macros |= {"SCALE": f"{float(tensor.scale)!r}f", "ZERO_POINT": f"({tensor.zero_point})"}
    return macros


def _braced(numbers: Sequence[int]) -> str:
    return "{" + ", ".join(map(str, numbers)) + "}"
