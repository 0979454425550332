"""The serialize stage: make the `.pte`, and read from it what the device would run."""

from dataclasses import replace

from ..backends.target import Lowered
from ..case import Case
from ..graphs.exported import buffers_without_values
from ..model import ModelUnderTest
from ..numerics.boundary import Boundary, with_scales
from ..numerics.wording import how_to_keep_values
from ..programs import Quantized
from ..runtime.calls import Serialized
from ..session import Session
from ..stage_errors import errors_blamed_on
from .files import StageFiles
from .lower import with_reasons


def serialize(
    lowered: Lowered,
    quantized: Quantized,
    model: ModelUnderTest,
    case: Case,
    session: Session,
    files: StageFiles,
) -> Serialized:
    # It imports ExecuTorch, which a run that finds everything in the cache never needs.
    from .program import ptds_of, pte_of, read_pte, to_executorch

    so_far = lowered.findings
    with errors_blamed_on("serialize", session.root, so_far):
        manager = lowered.manager or to_executorch(lowered.edge)
        # Serializing adds ops and drops others, so they are all read anew.
        findings = read_pte(
            pte_of(manager),
            case.target,
            session.child,
            session.root,
            quantized_io=model.recipe.quantized_io,
            estimates=so_far.estimates,
        )
        ptds = ptds_of(manager)
        buffers = buffers_without_values(manager.exported_program())
    at_zero = [_zero_buffer_warning(name) for name, value in buffers.items() if not value.any()]
    boundary = Boundary.of(quantized.runnable, findings.program_inputs, findings.program_outputs)
    findings = replace(
        with_reasons(findings, quantized, case.target, session.root),
        layers=so_far.layers,
        compiler_fault=so_far.compiler_fault,
        lost_buffer_updates=so_far.lost_buffer_updates,
        lost_initial_values=tuple(name for name, value in buffers.items() if value.any()),
        program_inputs=with_scales(findings.program_inputs, boundary.takes),
        program_outputs=with_scales(findings.program_outputs, boundary.returns),
        warnings=(*so_far.warnings, *at_zero, *findings.warnings),
    )
    program = Serialized(manager.buffer, findings, ptds)
    files.keep_serialized(program)
    files.keep_program("serialized", manager.exported_program())
    return program


def _zero_buffer_warning(name: str) -> str:
    return (
        f"The buffer {name} starts at zero, and the .pte does not say so. Have the firmware "
        f"zero the planned memory, or {how_to_keep_values([name])}."
    )
