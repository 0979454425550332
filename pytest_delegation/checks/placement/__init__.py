"""Does every op run on the accelerator, and would those on the CPU work there?"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...backends.on_host import missing_kernels
from ...backends.target import ExplainsFallbacks, Target
from ...build.finished import is_edge
from ...build.graphs import Quantized
from ...build.mode_blocks import blamed_on_its_block
from ...build.producers import Build, FileBuild, SourceBuild
from ...core.findings import Cause, CpuOp, Findings
from ...execute import pte
from ...execute.graphs.exported import is_dequantize, programs_of, short_name, updated_buffers
from ...execute.graphs.method import own_name
from ...execute.graphs.runnable import RunnableGraph
from ...execute.graphs.sources import place_of
from ..costs import by_block, by_kind, by_layer
from .dataflow import find_fallbacks
from .graph import read_graph
from .instructions import Origins, read_method
from .kernels import faults_on_real_kernels

_NO_REASON = "the partitioner did not take it, and gave no reason"
_ONLY_FILLS = "the method only fills or copies tensors, which is cheap: allow its ops"


def check_lowered_graph(build: Build, findings: Findings) -> Findings:
    """What the graph shows before it is serialized. If serializing fails, this is all there is."""
    if isinstance(build, FileBuild):
        if not is_edge(build.source):
            return findings
        return _placed(findings, _read_graphs(build.source, build))
    assert isinstance(build, SourceBuild)
    lowered, model = build.lowered, build.model
    build.files.keep(lowered.files)
    if lowered.edge is None:
        return findings
    with build.blamed_on("lower"):
        lost: set[str] = set()
        for name, method in model.methods.items():
            program = lowered.edge.exported_program(name)
            build.files.keep_program("lowered", program, method.label)
            kept = {own_name(buffer, model.buffer_names) for buffer in updated_buffers(program)}
            lost |= build.exported[name].updated_buffers - kept
        # A program that could not be given integer inputs still shows which op is in the way.
        placed = _read_graphs(lowered.edge, build, has_error=lowered.error is not None)
        return replace(
            _placed(findings, _with_reasons(placed, build)),
            estimates=lowered.estimates,
            layers=by_layer(lowered.costs),
            op_kinds=by_kind(lowered.costs),
            blocks=by_block(lowered.costs),
            compiler_fault=lowered.compiler_fault,
            lost_buffer_updates=tuple(sorted(lost)),
        )


def check_placement(build: Build, findings: Findings) -> Findings:
    """Every producer's program is judged here, from the `.pte`, so that they cannot disagree."""
    program, target = build.program, build.case.target
    with build.reading_the_program():
        file = program.outline
        plans, missing = pte.computing_plans(file.program), missing_kernels(file.program)
        methods = {
            plan.name: read_method(
                file.program,
                plan,
                target,
                Origins(program.graphs.get(plan.name), build.root),
                file.named_data,
            )
            for plan in plans
        }
        placed = find_fallbacks(
            {name: method.flow for name, method in methods.items()},
            quantized_io=build.quantized_io,
            has_delegates=target.traits.has_delegates,
        )
        # No `allow` makes a program pass that is wholly on the CPU, and its kernels can be slow.
        if placed.uses_the_device:
            calls = [call for method in methods.values() for call in method.kernel_calls]
            faults = faults_on_real_kernels(file.program, calls, missing, build.child)
            placed = replace(placed, device_faults=(*placed.device_faults, *faults))
        findings = replace(
            _placed(findings, _with_reasons(placed, build)),
            error=placed.error,
            kernels=pte.kernels(file.program),
            missing_kernels=missing,
        )
        for name in methods:
            findings = findings.with_interface(name, file.inputs_of(name), file.outputs_of(name))
        return findings


def _read_graphs(edge: Any, build: Build, *, has_error: bool = False) -> Findings:
    target = build.case.target
    return find_fallbacks(
        {name: read_graph(each, target, build.root) for name, each in programs_of(edge).items()},
        quantized_io=build.quantized_io and not has_error,
        has_delegates=target.traits.has_delegates,
    )


def _placed(findings: Findings, placed: Findings) -> Findings:
    """Serializing adds ops and drops others, so a later placement replaces an earlier one."""
    counts = ("delegates", "optimized_ops", "methods", "methods_without_delegate")
    names = (*counts, "cpu_ops", "device_faults", "graph")
    return replace(findings, **{name: getattr(placed, name) for name in names})


def _with_reasons(placed: Findings, build: Build) -> Findings:
    """Give each CPU op a reason that a user can act on. That needs the graphs that were lowered."""
    if not isinstance(build, SourceBuild):
        return placed
    ops = []
    for name, quantized in build.quantized.items():
        own = [op for op in placed.cpu_ops if op.method == name]
        ops += _explained(own, quantized, build.case.target, build.root)
    return replace(placed, cpu_ops=tuple(ops))


def _explained(found: list[CpuOp], quantized: Quantized, target: Target, root: Path) -> list[CpuOp]:
    exported = quantized.exported
    if exported.computes_nothing:
        return [replace(op, reason=_ONLY_FILLS) for op in found]
    ops = tuple(replace(op, reason=op.reason or _NO_REASON) for op in found)
    if isinstance(target, ExplainsFallbacks):
        is_quantized = exported.ends_up_quantized
        ops = target.in_plain_words(ops, exported.program, root, quantized=is_quantized)
    if target.traits.needs_integer_bias:
        ops = _blamed_on_float_biases(ops, quantized.graph, root)
    return [blamed_on_its_block(op, exported.mode_blocks) for op in ops]


_FLOAT_BIAS = (
    "its weights are quantized, but its bias is a float. After QAT, folding a batch norm into a "
    "convolution with bias=False leaves it so. Give the convolution bias=True before training, or "
    "run ExecuTorch's QuantizeFusedConvBnBiasAtenPass after convert_pt2e."
)


def _blamed_on_float_biases(
    ops: Sequence[CpuOp], graph: RunnableGraph, root: Path
) -> tuple[CpuOp, ...]:
    convolutions = (node for node in graph.fx.nodes if short_name(node).startswith("conv"))
    layers = {
        place_of(node, root).layer_key
        for node in convolutions
        if len(inputs := node.all_input_nodes) == 3
        and all(map(is_dequantize, inputs[:2]))
        and inputs[2] in graph.stored
    }
    return tuple(
        replace(op, reason=_FLOAT_BIAS, cause=Cause.FLOAT_BIAS)
        if "conv" in op.op and op.layer_key in layers
        else op
        for op in ops
    )
