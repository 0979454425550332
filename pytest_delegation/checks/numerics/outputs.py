"""Compare the lowered program's outputs and layers with what the quantized model gives."""

import io
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...build.producers import Build, SourceBuild
from ...build.reference import (
    Expectation,
    expected_from_states,
    fixed_shapes_assumed,
    methods_sharing_buffers,
)
from ...build.stage_errors import method_named
from ...core.errors import ToolError
from ...core.findings import Comparison, Findings, MeasuredOutput, Measurement
from ...execute.compare import distance, score_gap
from ...execute.graphs.method import own_name
from ...execute.runner import Buffers, Trace
from ..verdict import distances_of, first_fault
from .layers import Observed, compare_layers
from .program_run import is_worth_running

# Stands for NaN and infinity, which JSON cannot hold.
_BEYOND_MEASURE = 1e9
# Dequantized values are float32, so a whole number of steps comes out a little off.
_STEP_DECIMALS = 2


def check_numerics(build: Build, findings: Findings) -> Findings:
    if not isinstance(build, SourceBuild) or not is_worth_running(build, findings):
        return findings
    model, calls, expected = build.model, build.expected.calls, build.expected.by_method
    results, names = build.results, model.buffer_names
    stateless = methods_sharing_buffers(build.quantized, model)
    if stateless and results[0][1].buffers_before is not None:
        # Each call is expected anew from the lowered program's own state, so no error adds up.
        with build.blamed_on("numerics"):
            states = (_by_own_names(trace.buffers_before, names) for _, trace in results)
            expected = expected_from_states(stateless, calls, states)
    is_simulated = build.case.options.numerics == "fvp"
    runner = "fvp" if is_simulated else build.case.target.traits.host_runner
    for name, method in model.methods.items():
        graph = (stateless[name].quantized if stateless else build.quantized[name]).graph
        buffers = stateless[name].updated if stateless else {}
        with method_named(method.label), build.blamed_on("numerics"), fixed_shapes_assumed(graph):
            own = (
                result for call, result in zip(calls, results, strict=True) if call.method == name
            )
            observed = [
                Observed(
                    sample,
                    _with_buffers(build.boundaries[name].to_model(outputs), trace, buffers, names),
                    trace,
                )
                for sample, (outputs, trace) in zip(expected[name].samples, own, strict=True)
            ]
            measured = tuple(_measured(observed, buffers))
            layers, right_values = compare_layers(graph, observed, build.root)
        if fault := first_fault(layers, build.case.options.tolerance):
            np.save(saved := io.BytesIO(), right_values[fault])
            build.files.keep({"expected_layer.npy": saved.getvalue()})
        if measured:
            measurement = Measurement(runner, expected[name].sqnr_db, measured, layers)
            findings = replace(findings, measurements={**findings.measurements, name: measurement})
        findings = findings.with_warnings(*expected[name].warnings, method=method.label)
    return findings


def _by_own_names(buffers: Buffers | None, names: Collection[str]) -> Buffers:
    return {own_name(name, names): value for name, value in (buffers or {}).items()}


def _with_buffers(
    outputs: list[Any], trace: Trace, buffers: Mapping[int, str], names: Collection[str]
) -> list[Any]:
    """The outputs and then the buffers' next values. None is a buffer that the runner hides."""
    return [*outputs, *map(_by_own_names(trace.buffers_after, names).get, buffers.values())]


def _measured(calls: Sequence[Observed], buffers: Mapping[int, str]) -> Iterator[MeasuredOutput]:
    for sample, outputs, _ in calls:
        for index, expectation in sample.expected.items():
            if outputs[index] is not None or index not in buffers:
                found = compare_output(expectation, outputs[index], index, sample.name)
                comparison = replace(found.comparison, buffer=buffers.get(index))
                yield replace(found, comparison=comparison)


def compare_output(
    expected: Expectation, actual: Tensor, output: int, sample: str
) -> MeasuredOutput:
    if actual.shape != expected.values.shape:
        raise ToolError(
            f"The lowered program's output {output} has shape {tuple(actual.shape)}, "
            f"and the model's has {tuple(expected.values.shape)}.",
            transient=False,
        )
    if expected.choice:
        steps = score_gap(expected.choice.scores, expected.choice.dim, actual) / expected.step
    else:
        steps = distance(expected.values, actual) / expected.step
    steps = steps.nan_to_num(_BEYOND_MEASURE).clamp(max=_BEYOND_MEASURE)
    steps = steps.round(decimals=_STEP_DECIMALS)
    limit = round(expected.limit_steps, _STEP_DECIMALS)
    distances = distances_of(steps)
    off = distances.elements_beyond(limit)
    worst = tuple(int(i) for i in torch.unravel_index(steps.argmax(), steps.shape))
    comparison = Comparison(
        output=output,
        sample=sample,
        matches=off <= expected.elements_may_differ,
        max_steps=float(steps.max()),
        limit_steps=float(limit),
        step_size=expected.step,
        elements=steps.numel(),
        elements_off=off,
        worst_index=worst,
        expected=f"{expected.values[worst].item():.6g}",
        actual=f"{actual[worst].item():.6g}",
        channels_off=distances.channels_beyond(limit),
    )
    return MeasuredOutput(comparison, distances, expected.capped)
