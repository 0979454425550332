"""The lower stage: hand the quantized program to the backend, and see which ops it left."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torch.export import ExportedProgram

from ..backends.target import ExplainsFallbacks, Lowered, Miscompiled, Target
from ..case import Case
from ..costs.layers import layer_costs
from ..errors import StageFailure
from ..findings import CompilerFault, CpuOp, Findings, Place
from ..graphs.exported import buffer_writes, short_name, updated_buffers
from ..graphs.flatc import flatc_found
from ..graphs.method import own_name
from ..graphs.sources import called_function, place_of
from ..model import ModelUnderTest
from ..placement.dataflow import find_fallbacks
from ..placement.graph import read_graph
from ..placement.reasons import blamed_on_float_biases, blamed_on_its_block, rejections_noted
from ..programs import Quantized, findings_of
from ..session import Session
from ..stage_errors import errors_blamed_on
from .files import StageFiles
from .own_function import MustLower
from .shortcuts import forward_compiled_on_use

_NO_REASON = "the partitioner did not take it, and gave no reason"
_CYCLE = (
    "The model writes to the buffer {} and reads it in the same call. The write stays on the CPU, "
    "in the middle of what the partitioner takes for one delegate."
)
_ONLY_FILLS = "the method only fills or copies tensors, which is cheap: allow its ops"


def lower(
    quantized: Mapping[str, Quantized],
    model: ModelUnderTest,
    case: Case,
    session: Session,
    files: StageFiles,
) -> Lowered:
    target, root = case.target, session.root
    findings = findings_of(each.exported for each in quantized.values())
    # Read now, because lowering can lose the update of a buffer.
    updates = {name: _updates(each.exported.program, model) for name, each in quantized.items()}
    writes = [each for q in quantized.values() for each in _writes(q.exported.program, root)]
    with _cycles_blamed_on(writes), errors_blamed_on("lower", root, findings):
        if model.own_lowering:
            if (lowered := model.own_lowering.lowered) is None:
                raise MustLower
        else:
            with rejections_noted(), flatc_found(), forward_compiled_on_use():
                programs = {name: each.program for name, each in quantized.items()}
                spec = next(iter(quantized.values())).compile_spec
                lowered = target.lower(programs, spec, model.recipe, session.child)
        files.keep(lowered.files)
        if lowered.edge:
            programs = {name: lowered.edge.exported_program(name) for name in quantized}
            for name, program in programs.items():
                files.keep_program("lowered", program, model.by_method[name].method)
            # A program that could not be given integer inputs still shows which op is in the way.
            placed = find_fallbacks(
                {name: read_graph(program, target, root) for name, program in programs.items()},
                quantized_io=model.recipe.quantized_io and lowered.error is None,
                has_delegates=target.traits.has_delegates,
            )
            lost = (updates[name] - _updates(each, model) for name, each in programs.items())
            findings = replace(
                with_reasons(placed, quantized, target, root),
                estimates=lowered.estimates,
                layers=layer_costs(lowered.costs, root),
                compiler_fault=compiler_fault(lowered.miscompiled, root),
                lost_buffer_updates=tuple(sorted(set().union(*lost))),
                warnings=findings.warnings,
            )
    if lowered.error:
        with _cycles_blamed_on(writes), errors_blamed_on("lower", root, findings):
            raise lowered.error
    return replace(lowered, findings=findings)


def _writes(program: ExportedProgram, root: Path) -> list[tuple[Place, str]]:
    """Each write to a buffer. Those to a part of one come first, as the likelier cause."""
    writes = sorted(buffer_writes(program).items(), key=lambda w: short_name(w[0]) == "copy")
    return [(place_of(node, root), own_name(buffer, ())) for node, buffer in writes]


@contextmanager
def _cycles_blamed_on(writes: Sequence[tuple[Place, str]]) -> Iterator[None]:
    """The partitioner's own error names no op."""
    try:
        yield
    except StageFailure as failure:
        if not writes or "dependency cycles" not in failure.error.message:
            raise
        place, buffer = writes[0]
        error = replace(
            failure.error,
            message=f"{failure.error.message}\n{_CYCLE.format(buffer)}",
            source=place.source,
            source_line=place.source_line,
        )
        raise StageFailure(error, failure.findings) from failure.__cause__


def _updates(program: ExportedProgram, model: ModelUnderTest) -> set[str]:
    names = model.buffer_names if model.method or model.methods else ()
    return {own_name(buffer, names) for buffer in updated_buffers(program)}


def compiler_fault(miscompiled: Miscompiled | None, root: Path) -> CompilerFault | None:
    if miscompiled is None:
        return None
    function = called_function(miscompiled.node)
    name = function if function and "quantize" not in function else miscompiled.name
    place = replace(place_of(miscompiled.node, root), op=name)
    return CompilerFault(**vars(place), known_as=miscompiled.known_as)


def with_reasons(
    findings: Findings, quantized: Mapping[str, Quantized], target: Target, root: Path
) -> Findings:
    """Give each CPU op a reason that a user can act on."""
    ops = []
    for name, each in quantized.items():
        ops += _explained([op for op in findings.cpu_ops if op.method == name], each, target, root)
    return replace(findings, cpu_ops=tuple(ops))


def _explained(found: list[CpuOp], quantized: Quantized, target: Target, root: Path) -> list[CpuOp]:
    exported = quantized.exported
    if exported.computes_nothing:
        return [replace(op, reason=_ONLY_FILLS) for op in found]
    ops = tuple(replace(op, reason=op.reason or _NO_REASON) for op in found)
    if isinstance(target, ExplainsFallbacks):
        is_quantized = exported.ends_up_quantized
        ops = target.in_plain_words(ops, exported.program, root, quantized=is_quantized)
    if target.traits.needs_integer_bias:
        ops = blamed_on_float_biases(ops, quantized.runnable, root)
    return [blamed_on_its_block(op, exported.mode_blocks) for op in ops]
