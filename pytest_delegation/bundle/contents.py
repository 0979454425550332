"""Make the files of one bundle."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from ..backends import installed_versions
from ..backends.on_host import HostProgram
from ..backends.target import Target
from ..costs.memory import delegates_of
from ..errors import DelegationSetupError, ToolError
from ..figures import all_figures
from ..findings import ProgramTensor, main_method
from ..graphs import pte
from ..graphs.bpte import Vector, write_bpte
from ..isolation.child import Child
from ..numerics.alone import seeded_inputs
from ..numerics.quantization import Quantization
from ..report.templating import template
from ..result import Result
from ..runtime.calls import Finished, KernelFailed, NotRunnable, RunFailed
from .folders import GENERATOR, MANIFEST, Bundles, Label

FORMAT = 1
_BYTES_PER_LINE = 16
_NO_VECTORS = "The bundle has no model.bpte, since the program does not run on the host: it has {}."
_C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t"}


def with_bundle(
    result: Result,
    bundles: Bundles,
    program: Finished,
    target: Target,
    child: Child,
    example: Mapping[str, Sequence[Any]] | None = None,
) -> Result:
    """Hand `bundles` the files for a result that has passed. `example` has each method's input."""
    files = {"model.pte": program.pte}
    files |= {f"weights_{n}.ptd": content for n, content in enumerate(program.ptds)}
    vectors: list[Vector] = []
    try:
        vectors = _golden_vectors(program, HostProgram(program, child), result, example)
        files["model.bpte"] = write_bpte(program.pte, program.file.program, vectors)
    except NotRunnable as error:
        result = result.with_warnings(_NO_VECTORS.format(error))
    except ToolError as error:
        raise DelegationSetupError(f"The bundle's test vectors cannot be made. {error}") from None
    label = bundles.next_label(result)
    files["model.h"] = _header(program, result, label).encode()
    manifest = _manifest(program, target, result, label, files, len(vectors))
    text = json.dumps(manifest, indent=1, ensure_ascii=False, allow_nan=False)
    bundles.add(label, {**files, MANIFEST: f"{text}\n".encode(errors="backslashreplace")})
    return replace(result, bundle=label.folder)


def _golden_vectors(
    program: Finished,
    host: HostProgram,
    result: Result,
    example: Mapping[str, Sequence[Any]] | None,
) -> list[Vector]:
    """None of the user's data but the example goes in, since the bundle is handed on."""
    parsed, vectors = program.file.program, []
    for plan in pte.computing_plans(parsed):
        made_up = seeded_inputs(parsed, plan)
        # A board may run the first vector only, and an example of zeros would prove little.
        if example is not None and plan.name in example:
            takes = result.interface_of(plan.name).program_inputs
            own = list(map(_converted, example[plan.name], takes))
            varies = any(isinstance(x, Tensor) and bool(x.min() < x.max()) for x in own)
            calls = [own, made_up[0]] if varies else [made_up[0], own]
        else:
            own, calls = None, made_up
        found: list[Vector] = []
        for inputs in calls:
            host.reset()
            # A made-up value can be no valid index.
            with suppress(*(() if inputs is own else (RunFailed, KernelFailed))):
                found.append(Vector(plan.name, inputs, host.run(plan.name, inputs)))
        if not found:
            raise NotRunnable(f"a method {plan.name} that takes none of the made-up inputs")
        vectors += found[:2]
    # A method without outputs returns None, and leaves nothing to compare.
    vectors = [each for each in vectors if any(output is not None for output in each.outputs)]
    for vector in vectors:
        if not all(isinstance(x, Tensor | int | float) for x in (*vector.inputs, *vector.outputs)):
            raise NotRunnable("an input or output that is no tensor or number")
    return vectors


def _converted(leaf: Any, spec: ProgramTensor | None) -> Any:
    """The model's input as the program takes it."""
    if spec is None or not isinstance(leaf, Tensor) or not leaf.is_floating_point():
        return leaf
    dtype = getattr(torch, spec.dtype)
    if spec.scale is None or spec.zero_point is None:
        return leaf.to(dtype)
    limits = torch.iinfo(dtype)
    conversion = Quantization(spec.scale, spec.zero_point, limits.min, limits.max, dtype)
    return conversion.quantize(leaf.float())


def _header(program: Finished, result: Result, label: Label) -> str:
    data = program.pte
    rows = (data[at : at + _BYTES_PER_LINE] for at in range(0, len(data), _BYTES_PER_LINE))
    parsed = program.file.program
    plans = {plan.name: plan for plan in pte.computing_plans(parsed)}
    # Names that differ only in what C cannot spell, or in case, are told apart by a number.
    spelled = [re.sub(r"[^A-Z0-9]", "_", each.name.upper()) for each in result.methods]
    prefixes = {"MODEL": main_method(plans)} | {
        f"MODEL_METHOD_{name}{f'_{n}' * (spelled.count(name) > 1)}": each.name
        for n, (name, each) in enumerate(zip(spelled, result.methods, strict=True))
    }
    return template("bundle/model.h.jinja").render(
        # Nothing else in the header is the user's text, and this has no character that C reads.
        folder=label.folder.encode("ascii", errors="backslashreplace").decode().replace("\\", "_"),
        sha256=hashlib.sha256(data).hexdigest(),
        size=len(data),
        rows=(f"0x{row.hex(',').replace(',', ',0x')}," for row in rows),
        sides={
            f"{prefix}_{side}": list(map(_in_c, tensors))
            for prefix, name in prefixes.items()
            for side, tensors in (
                ("INPUT", result.interface_of(name).program_inputs),
                ("OUTPUT", result.interface_of(name).program_outputs),
            )
        },
        # The format leaves entry 0 unused.
        planned={key: plans[name].non_const_buffer_sizes[1:] for key, name in prefixes.items()},
        shared=[number - 1 for number in pte.shared_arenas(parsed)],
        memory=result.memory,
    )


def _in_c(tensor: ProgramTensor | None) -> dict[str, Any] | None:
    if tensor is None:
        return None
    dtype = getattr(torch, tensor.dtype)
    count = int(torch.Size(tensor.shape).numel())
    macros: dict[str, Any] = {}
    if "int" in tensor.dtype or tensor.dtype in _C_TYPES:
        macros["TYPE"] = _C_TYPES.get(tensor.dtype, f"{tensor.dtype}_t")
    macros |= {"COUNT": count, "BYTES": count * dtype.itemsize, "RANK": len(tensor.shape)}
    if tensor.shape:
        macros |= {"SHAPE": _braced(tensor.shape), "DIM_ORDER": _braced(tensor.dim_order)}
    if dtype.is_floating_point:
        macros |= {"SCALE": "1.0f", "ZERO_POINT": 0}
    elif tensor.scale is not None:
        macros |= {"SCALE": f"{float(tensor.scale)!r}f", "ZERO_POINT": f"({tensor.zero_point})"}
    return macros


def _braced(numbers: Sequence[int]) -> str:
    return "{" + ", ".join(map(str, numbers)) + "}"


def _manifest(
    program: Finished,
    target: Target,
    result: Result,
    label: Label,
    files: dict[str, bytes],
    vectors: int,
) -> dict[str, Any]:
    found = asdict(result)
    clock = {"clock_mhz": result.estimates.clock_mhz} if result.estimates else {}
    return {
        "generator": GENERATOR,
        "format": FORMAT,
        "nodeid": label.nodeid,
        "model": result.model,
        "target": result.target,
        "layout": result.layout,
        "sha256": hashlib.sha256(program.pte).hexdigest(),
        "files": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
        "versions": installed_versions(),
        "board": target.board(delegates_of(program.file.program)) | clock,
        "figures": all_figures(result),
        "test_vectors": vectors,
        "methods": [
            {key: each[key] for key in ("name", "cycles", "program_inputs", "program_outputs")}
            for each in found["methods"]
        ],
        **{
            key: found[key]
            for key in (
                *("kernels", "missing_kernels", "program_inputs", "program_outputs", "memory"),
                *("program_run", "against_model", "state", "warnings"),
            )
        },
    }
