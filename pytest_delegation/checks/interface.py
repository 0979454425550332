"""Does the program take and return what the model does, and with which scales?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..build.producers import Build, FileBuild, InputRefused, SourceBuild
from ..core.errors import DelegationSetupError
from ..core.findings import AgainstModel, Findings, ProgramTensor, TransientError
from ..core.wording import counted
from ..execute import pte
from ..execute.float_io import with_scales
from ..execute.layouts import is_float_tensor
from ..execute.runner import model_outputs
from ..model.model import Method

_NO_SCALE = (
    "{place} of {name} is {dtype} where the model has floats, and the file does not record its "
    "scale and zero point. The passes QuantizeInputs and QuantizeOutputs record them. After "
    "to_edge_transform_and_lower, write:\n"
    "    from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs\n"
    "    edge = edge.transform([QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])])\n"
    "Or give them to to_edge_transform_and_lower, as a float and an int:\n"
    '    constant_methods={{"{key}_scale": scale, "{key}_zp": zero_point}}'
)


_NOT_RUN = (
    "{} cannot be held against the model, because it does not run on the host: {}. "
    "Check it with assert_fully_delegated, and the model without program."
)


def check_interface(build: Build, findings: Findings) -> Findings:
    if isinstance(build, SourceBuild):
        for name, boundary in build.boundaries.items():
            own = findings.interface_of(name)
            inputs = with_scales(own.program_inputs, boundary.takes)
            outputs = with_scales(own.program_outputs, boundary.returns)
            findings = findings.with_interface(name, inputs, outputs)
        return findings
    assert isinstance(build, FileBuild)
    run, name = findings.program_run, build.program.name
    if build.given is None or run is None or findings.wrong_run:
        return findings
    if not findings.ran_in_full:
        message = _NOT_RUN.format(
            name, run.problem or f"it has the kernel {run.skipped_kernels[0]}"
        )
        error = TransientError(stage="numerics", message=message, inconclusive=True)
        return replace(findings, error=error)
    outputs_by_method = build.example_outputs
    with build.reading_the_program():
        for method in build.model.methods.values():
            if problem := _difference(build, method, outputs_by_method[method.name]):
                verdict = AgainstModel(
                    program=name, matches=False, problem=problem, method=method.label
                )
                return replace(findings, against_model=verdict)
    return findings


def can_be_compared(build: Build, findings: Findings) -> bool:
    """Whether a finished program has a model, runs on the host, and has the model's interface."""
    has_other_interface = findings.against_model and findings.against_model.problem
    return build.given is not None and findings.ran_in_full and not has_other_interface


def _difference(build: FileBuild, method: Method, outputs: Sequence[Any]) -> str | None:
    """How a finished program differs from a method that returns `outputs` for its example."""
    file, leaves = build.program.file, method.example.leaves
    if method.name not in build.boundaries:
        return f"It has no method {method.name}"
    takes, gives = file.inputs_of(method.name), file.outputs_of(method.name)
    returns = model_outputs(gives, len(outputs))
    if len(leaves) != len(takes):
        return f"It takes {counted(len(takes), 'input')}, and the model {len(leaves)}"
    written_inputs = gives[: len(gives) - len(returns)]
    if len(returns) < len(outputs) or any(each not in takes for each in written_inputs):
        return f"It returns {counted(len(gives), 'output')}, and the model {len(outputs)}"
    _require_scales(build.program.name, "input", takes, leaves)
    _require_scales(build.program.name, "output", returns, outputs)
    try:
        build.as_model.reset()
        found = build.as_model.run(method.name, leaves)
    except InputRefused as refusal:
        return str(refusal)
    for position, (own, theirs) in enumerate(zip(outputs, found, strict=True)):
        if _kind(own) != _kind(theirs):
            both = f"{pte.described(theirs)}, and the model's is {pte.described(own)}"
            return f"Its output {position} is {both}"
    return None


def _kind(value: Any) -> object:
    """Widths may differ, since Arm's quantizer makes 32-bit integers of 64-bit ones."""
    return (value.shape, value.is_floating_point()) if isinstance(value, Tensor) else None


def _require_scales(
    name: str, side: str, specs: Sequence[ProgramTensor | None], values: Sequence[Any]
) -> None:
    for position, (spec, value) in enumerate(zip(specs, values, strict=True)):
        if (
            spec
            and spec.dtype in pte.QUANTIZED_DTYPES
            and is_float_tensor(value)
            and not spec.scale
        ):
            place, key = f"{side.capitalize()} {position}", f"{side}{position}"
            raise DelegationSetupError(
                _NO_SCALE.format(place=place, name=name, dtype=spec.dtype, key=key)
            )
