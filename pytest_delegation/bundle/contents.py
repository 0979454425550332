"""Make the files of one bundle."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from ..backends import installed_versions
from ..backends.target import Target
from ..costs.memory import delegates_of
from ..errors import DelegationSetupError, ToolError
from ..figures import all_figures
from ..findings import ProgramTensor
from ..graphs.bpte import write_bpte
from ..isolation.child import Child
from ..numerics.quantization import Quantization
from ..result import Result
from ..runtime.calls import Finished, NotRunnable
from .board_test import board_test, why_no_board_test
from .folders import Bundles
from .header import header, main_method_of

_NO_VECTORS = "The bundle has no model.bpte, since {}."


def with_bundle(
    result: Result,
    bundles: Bundles,
    program: Finished,
    target: Target,
    child: Child,
    example: Mapping[str, Sequence[Any]] | None = None,
) -> Result:
    """Hand `bundles` the files for a result that has passed. `example` has each method's input."""
    inputs = {
        method: list(map(_converted, leaves, result.interface_of(method).program_inputs))
        for method, leaves in (example or {}).items()
    }
    files = {"model.pte": program.pte}
    files |= {f"weights_{n}.ptd": content for n, content in enumerate(program.ptds)}
    test, why_none = None, why_no_board_test(program)
    try:
        if why_none is None:
            test = board_test(program, child, inputs)
            files["model.bpte"] = write_bpte(program.pte, program.file.program, test.vectors)
    except NotRunnable as error:
        why_none = f"the program does not run on the host: it has {error}"
        result = result.with_warnings(_NO_VECTORS.format(why_none))
    except ToolError as error:
        raise DelegationSetupError(f"The bundle's test vectors cannot be made. {error}") from None
    files["model.h"] = header(program, result, bundles.next_name(result), inputs).encode()
    manifest = _manifest(program, target, result) | {
        "test_vectors": len(test.vectors) if test else 0,
        "board_test": test and {"method": test.method, "atol": test.atol, "rtol": test.rtol},
        "no_board_test": why_none,
    }
    return bundles.add(result, files, manifest)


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


def _manifest(program: Finished, target: Target, result: Result) -> dict[str, Any]:
    found, main = asdict(result), main_method_of(program)
    interface = asdict(result.interface_of(main))
    clock = {"clock_mhz": result.estimates.clock_mhz} if result.estimates else {}
    return {
        "model": result.model,
        "model_digest": program.made_from and asdict(program.made_from),
        "target": result.target,
        "layout": result.layout,
        "versions": installed_versions(),
        "board": target.board(delegates_of(program.file.program)) | clock,
        "figures": all_figures(result),
        "main_method": main,
        **{key: interface[key] for key in ("program_inputs", "program_outputs")},
        "methods": [
            {key: each[key] for key in ("name", "cycles", "program_inputs", "program_outputs")}
            for each in found["methods"]
        ],
        **{
            key: found[key]
            for key in (
                *("kernels", "missing_kernels", "memory"),
                *("program_run", "against_model", "state", "warnings"),
            )
        },
    }
