"""The serialize stage: make the `.pte`, and read from it what the device would run."""

from collections.abc import Mapping
from dataclasses import replace

from ..backends.target import Lowered
from ..case import Case
from ..graphs.exported import buffers_without_values, programs_of
from ..graphs.method import own_name
from ..model import ModelUnderTest
from ..numerics.boundary import boundaries_of, with_scales
from ..numerics.wording import how_to_keep_values
from ..programs import Quantized
from ..runtime.calls import Serialized
from ..session import Session
from ..stage_errors import errors_blamed_on
from .files import StageFiles
from .lower import with_reasons
from .state import with_fed_back


def serialize(
    lowered: Lowered,
    quantized: Mapping[str, Quantized],
    model: ModelUnderTest,
    case: Case,
    session: Session,
    files: StageFiles,
) -> Serialized:
    # They import ExecuTorch, which a run that finds everything in the cache never needs.
    from .program import ptds_of, pte_of, read_pte, to_executorch
    from .sharing import shared_buffers, unshared_buffers

    so_far, names = lowered.findings, model.buffer_names
    shared = shared_buffers({name: each.as_exported for name, each in quantized.items()}, names)
    with errors_blamed_on("serialize", session.root, so_far):
        manager = lowered.manager or to_executorch(lowered.edge, shares_buffers=bool(shared))
        ptds = ptds_of(manager)
        # Serializing adds ops and drops others, so they are all read anew.
        findings = read_pte(
            pte_of(manager, ptds),
            case.target,
            session.child,
            session.root,
            quantized_io=model.recipe.quantized_io,
            estimates=so_far.estimates,
        )
        lacking = buffers_without_values(programs_of(manager).values())
    buffers = {own_name(key, names if model.methods else ()): v for key, v in lacking.items()}
    at_zero = [_zero_buffer_warning(name) for name, value in buffers.items() if not value.any()]
    findings = replace(
        with_reasons(findings, quantized, case.target, session.root),
        layers=so_far.layers,
        compiler_fault=so_far.compiler_fault,
        lost_buffer_updates=so_far.lost_buffer_updates,
        lost_initial_values=tuple(name for name, value in buffers.items() if value.any()),
        unshared_buffers=unshared_buffers(manager.executorch_program, shared, names),
        warnings=(*so_far.warnings, *at_zero, *findings.warnings),
    )
    runnable = {name: each.runnable for name, each in quantized.items()}
    for name, boundary in boundaries_of(runnable, findings).items():
        own = findings.interface_of(name)
        findings = findings.with_interface(
            name,
            with_scales(own.program_inputs, boundary.takes),
            with_scales(own.program_outputs, boundary.returns),
        )
        findings = findings.with_method(name, cycles=lowered.cycles_by_method.get(name))
    program = Serialized(manager.buffer, with_fed_back(findings, model, runnable), ptds)
    files.keep_serialized(program)
    for name, each in model.by_method.items():
        files.keep_program("serialized", manager.exported_program(name), each.method)
    return program


def _zero_buffer_warning(name: str) -> str:
    return (
        f"The buffer {name} starts at zero, and the .pte does not say so. Have the firmware "
        f"zero the planned memory, or {how_to_keep_values([name])}."
    )
