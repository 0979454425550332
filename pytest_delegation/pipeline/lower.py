"""The lower stage: hand the quantized program to the backend, and see which ops it left."""

from dataclasses import replace
from pathlib import Path

from ..backends.target import ExplainsFallbacks, Lowered, Miscompiled, Target
from ..case import Case
from ..costs.layers import layer_costs
from ..findings import CompilerFault, Findings
from ..graphs.exported import updated_buffers
from ..graphs.flatc import flatc_found
from ..graphs.sources import called_function, place_of
from ..model import ModelUnderTest
from ..placement.dataflow import find_fallbacks
from ..placement.graph import read_graph
from ..placement.reasons import blamed_on_float_biases, blamed_on_its_block, rejections_noted
from ..programs import Quantized
from ..session import Session
from ..stage_errors import errors_blamed_on
from .files import StageFiles
from .shortcuts import forward_compiled_on_use

_NO_REASON = "the partitioner did not take it, and gave no reason"


def lower(
    quantized: Quantized, model: ModelUnderTest, case: Case, session: Session, files: StageFiles
) -> Lowered:
    target, root, findings = case.target, session.root, quantized.exported.findings
    # Read now, because lowering can lose the update of a buffer.
    updates = updated_buffers(quantized.exported.program)
    with errors_blamed_on("lower", root, findings):
        if model.own_lowering:
            lowered = model.own_lowering.lowered
        else:
            with rejections_noted(), flatc_found(), forward_compiled_on_use():
                spec = quantized.compile_spec
                lowered = target.lower(quantized.program, spec, model.recipe, session.child)
        files.keep(lowered.files)
        if lowered.edge:
            program = lowered.edge.exported_program()
            files.keep_program("lowered", program)
            # A program that could not be given integer inputs still shows which op is in the way.
            placed = find_fallbacks(
                {"forward": read_graph(program, target, root)},
                quantized_io=model.recipe.quantized_io and lowered.error is None,
                has_delegates=target.traits.has_delegates,
            )
            findings = replace(
                with_reasons(placed, quantized, target, root),
                estimates=lowered.estimates,
                layers=layer_costs(lowered.costs, root),
                compiler_fault=compiler_fault(lowered.miscompiled, root),
                lost_buffer_updates=tuple(sorted(updates - updated_buffers(program))),
                warnings=findings.warnings,
            )
    if lowered.error:
        with errors_blamed_on("lower", root, findings):
            raise lowered.error
    return replace(lowered, findings=findings)


def compiler_fault(miscompiled: Miscompiled | None, root: Path) -> CompilerFault | None:
    if miscompiled is None:
        return None
    function = called_function(miscompiled.node)
    name = function if function and "quantize" not in function else miscompiled.name
    place = replace(place_of(miscompiled.node, root), op=name)
    return CompilerFault(**vars(place), known_as=miscompiled.known_as)


def with_reasons(findings: Findings, quantized: Quantized, target: Target, root: Path) -> Findings:
    """Give each CPU op a reason that a user can act on."""
    exported = quantized.exported
    ops = tuple(replace(op, reason=op.reason or _NO_REASON) for op in findings.cpu_ops)
    if isinstance(target, ExplainsFallbacks):
        is_quantized = exported.ends_up_quantized
        ops = target.in_plain_words(ops, exported.program, root, quantized=is_quantized)
    if target.traits.needs_integer_bias:
        ops = blamed_on_float_biases(ops, quantized.runnable, root)
    ops = tuple(blamed_on_its_block(op, exported.mode_blocks) for op in ops)
    return replace(findings, cpu_ops=ops)
