"""Hold findings against the user's limits, and give the case its status."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING

from ..backends.target import Target
from ..build.case import Case
from ..core.errors import DelegationSetupError
from ..core.faults import FaultCode, Status, faults_in
from ..core.figures import BUDGET_FIGURES
from ..core.findings import (
    AgainstModel,
    Budget,
    Comparison,
    CpuOp,
    Distances,
    Divergence,
    Facts,
    Findings,
    LayerFault,
    MeasuredLayers,
    MeasuredOutput,
    Measurement,
    Numerics,
    Shortfall,
    op_family,
)
from ..core.options import SOUND_SQNR, Options
from ..core.result import Result
from ..core.warning_codes import CaseWarning, WarningCode
from .accuracy.limits import poor_accuracy_warnings, require_measured, shortfalls
from .coverage import limits_in_force, why_not_checked

if TYPE_CHECKING:
    from torch import Tensor

    from ..model.model import Model


_MADE_STATIC = (
    "The exported program has dynamic shapes, and {} needs static ones. It was checked at the "
    "size of its inputs: export it without dynamic_shapes to ship that."
)


def judge_case(findings: Findings, model: Model, case: Case) -> Result:
    """The case's result. A limit whose figure was not measured is a setup error, not a pass."""
    target, options, recipe = case.target, case.options, model.recipe
    options = replace(options, budgets={**options.budgets, **target.budgets})
    findings = with_numerics(findings, options.tolerance, options.min_sqnr)
    if model.has_dynamic_shapes and not target.traits.takes_dynamic_shapes:
        findings = findings.with_warnings(
            WarningCode.MADE_STATIC.saying(_MADE_STATIC.format(target.id))
        )
    if findings.accuracy:
        require_measured(findings.accuracies, options.accuracy_limits)
    result = replace(
        judge(findings, options, target),
        layout=case.layout,
        model=model.name,
        inputs=model.described_in(case.layout),
        best_layout=target.traits.best_layout,
        has_own_lowering=bool(recipe.lower or recipe.transform_passes or target.traits.is_users),
    )
    require_measured_budgets(result, options.budgets)
    return result


def judge(findings: Findings, options: Options, target: Target) -> Result:
    device = target.traits.device
    findings = replace(findings, cpu_ops=_mark_allowed(findings.cpu_ops, options.allow))
    misplaced = (FaultCode.CPU_OP, FaultCode.NO_DELEGATE, FaultCode.DEVICE_FAULT)
    is_explained = any(fault.code in misplaced for fault in faults_in(findings, (), (), device))
    if is_explained and findings.error and findings.error.stage == "numerics":
        # Runners often fail on such a program. Report its ops, which are the real fault.
        text = f"The numbers were not compared: {findings.error.message.splitlines()[0]}"
        warning = WarningCode.NUMBERS_NOT_COMPARED.saying(text)
        findings = replace(findings, error=None).with_warnings(warning)
    budgets = measured_budgets(findings, options.budgets)
    missed: tuple[Shortfall, ...] = ()
    for accuracy in findings.accuracies:
        found = shortfalls(accuracy, options.accuracy_limits)
        missed += tuple(replace(each, method=accuracy.method) for each in found)
        warnings = poor_accuracy_warnings(accuracy, options.accuracy_limits)
        findings = findings.with_warnings(*warnings, method=accuracy.method)
    first_fault = next(faults_in(findings, missed, budgets, device), None)
    # Findings that do not say where the ops run have not been checked.
    without_fault = Status.ERROR if findings.delegates is None else Status.DELEGATED
    return Result(
        **{each.name: getattr(findings, each.name) for each in fields(Facts)},
        target=target.id,
        device=device,
        layout=None,
        status=first_fault.code.status if first_fault else without_fault,
        allow=dict(options.allow or {}),
        budgets=budgets,
        shortfalls=missed,
        accuracy_limits=limits_in_force(findings, options),
        why_not_checked=why_not_checked(findings, options, target.traits),
        ignore_warnings=options.ignore_warnings,
    )


def _mark_allowed(ops: tuple[CpuOp, ...], allow: Mapping[str, int] | None) -> tuple[CpuOp, ...]:
    left = Counter(allow)
    marked = []
    for op in ops:
        marked.append(replace(op, allowed=left[op_family(op.op)] > 0))
        left[op_family(op.op)] -= 1
    return tuple(marked)


# Hold a program's figures against its budgets.


USE_LOWER = "Check the model with delegation.check(model, inputs, lower=your_export_function)"


def measured_budgets(findings: Findings, limits: Mapping[str, float]) -> tuple[Budget, ...]:
    figures = _figures(findings)
    # Methods are called at different times, so a limit on time holds for each.
    slowest = max(findings.methods, key=lambda method: method.cycles or 0, default=None)
    methods = {}
    if slowest and slowest.cycles and findings.estimates and findings.estimates.clock_mhz:
        milliseconds = slowest.cycles / (findings.estimates.clock_mhz * 1000)
        figures |= {"cycles": slowest.cycles, "milliseconds": milliseconds}
        methods = dict.fromkeys(("cycles", "milliseconds"), slowest.name)
    return tuple(
        Budget(name=name, limit=limit, figure=figure, method=methods.get(key))
        for name, limit in limits.items()
        if (figure := figures.get(key := BUDGET_FIGURES[name])) is not None
    )


def _figures(findings: Findings) -> dict[str, float | None]:
    figures: dict[str, float | None] = {"delegates": findings.delegates}
    if memory := findings.memory:
        figures |= {**vars(memory), "flash_bytes": memory.weight_bytes}
        # Without a cache, all that the NPU writes to is in SRAM.
        if memory.cache_bytes == 0 and memory.sram_weight_bytes is not None:
            working = memory.scratch_bytes + memory.state_bytes
            figures["sram_bytes"] = working + memory.sram_weight_bytes
    if findings.estimates:
        figures |= vars(findings.estimates)
    return figures


def require_measured_budgets(result: Result, limits: Mapping[str, float]) -> None:
    """A program must not pass a budget for lack of a figure."""
    measured = {budget.name for budget in result.budgets}
    for name in limits:
        if result.passed and name not in measured:
            raise DelegationSetupError(f"{name} cannot be checked: {_why_unknown(result)}")


def _why_unknown(result: Result) -> str:
    assert result.memory is not None
    if result.memory.weight_bytes is None:
        return "the NPU's weights are stored outside the .pte. Drop this budget."
    if result.memory.sram_weight_bytes is None:
        return (
            "the program was compiled with a Vela ini file that is not here, and that file says "
            "which memory holds what. Give it as EthosU(..., config_ini=...), or --config-ini."
        )
    return (
        "in this memory mode the NPU uses SRAM as a cache, and a finished program does not say "
        f"how much of it. {USE_LOWER}, or limit its DRAM with EthosU(..., max_scratch_size=...)."
    )


# What a comparison of numbers means under the user's tolerance, or under the default limits.


def with_numerics(
    findings: Findings, tolerance: float | None, min_sqnr: float | None = None
) -> Findings:
    """Judge each method. The whole program gets the figures of the one that fares worst."""
    against = [_against_under(tolerance, min_sqnr, findings.against_model)]
    for method in findings.methods:
        against.append(_against_under(tolerance, min_sqnr, method.against_model))
        findings = findings.with_method(method.name, against_model=against[-1])
    found = []
    for name, measurement in findings.measurements.items():
        found.append(numerics := _numerics(measurement, tolerance, min_sqnr))
        findings = findings.with_method(name, numerics=numerics)
        if tolerance is None and not numerics.layers_compared:
            capped = {e.comparison.output for e in measurement.outputs if e.limit_was_capped}
            warnings = map(_capped_limit_warning, sorted(capped))
            findings = findings.with_warnings(*warnings, method=name if findings.methods else None)
    return replace(
        findings,
        numerics=max(found, key=_badness, default=findings.numerics),
        against_model=min(filter(None, against), key=lambda each: each.matches, default=None),
    )


def _badness(numerics: Numerics) -> tuple[bool, float]:
    return not numerics.matches, numerics.max_steps / (numerics.limit_steps or 1)


def _against_under(
    tolerance: float | None, min_sqnr: float | None, against: AgainstModel | None
) -> AgainstModel | None:
    # Whoever sets `min_sqnr` has said how much noise is acceptable, as for placeholder weights.
    if against and against.proves_little and min_sqnr is None and tolerance is None:
        return replace(against, matches=False)
    if against is None or against.max_steps is None or tolerance is None:
        return against
    return replace(against, matches=against.max_steps <= tolerance, tolerance=tolerance)


def _numerics(
    measurement: Measurement, tolerance: float | None, min_sqnr: float | None
) -> Numerics:
    # A tolerance is the user's own limit for the outputs, and holds whatever the layers show.
    covered = measurement.layers.covered if tolerance is None else ()
    least = max(min_sqnr or SOUND_SQNR, SOUND_SQNR)
    tables = {t.divergence.sample: t for t in measurement.layers.coarse_tables if t.sqnr_db < least}
    covered = tuple(sample for sample in covered if sample not in tables)
    outputs = (_output_under(tolerance, output) for output in measurement.outputs)
    comparisons = tuple(replace(c, covered_by_layers=c.sample in covered) for c in outputs)
    worst = max(comparisons, key=lambda c: (c.is_fault, c.max_steps / (c.limit_steps or 1)))
    fault = first_fault(measurement.layers, tolerance)
    divergence = _layer_under(tolerance, fault) if fault else None
    if divergence is None and worst.is_fault and worst.sample in tables:
        divergence = tables[worst.sample].divergence
    matches = not worst.is_fault and fault is None
    is_too_tight = not matches and tolerance is not None
    return Numerics(
        runner=measurement.runner,
        matches=matches,
        max_steps=worst.max_steps,
        limit_steps=worst.limit_steps,
        sqnr_db=measurement.sqnr_db,
        comparisons=comparisons,
        layers_compared=divergence.layers_before + 1 if divergence else measurement.layers.compared,
        layers_total=measurement.layers.total,
        first_divergence=divergence,
        is_rounding=is_too_tight and _numerics(measurement, None, min_sqnr).matches,
    )


def first_fault(layers: MeasuredLayers, tolerance: float | None) -> LayerFault | None:
    """The earliest wrong layer, on the sample on which it is worst."""
    left = ([f for f in each if f.tolerated_from > (tolerance or 0)] for each in layers.faults)
    first = [faults[0] for faults in left if faults]
    return min(first, key=lambda f: (f.position, -f.divergence.max_steps), default=None)


def distances_of(steps: Tensor) -> Distances:
    values, counts = steps.double().unique(return_counts=True)
    largest = steps.movedim(1, 0).flatten(1).amax(1).tolist() if steps.ndim > 1 else ()
    return Distances(tuple(zip(values.tolist(), counts.tolist(), strict=True)), tuple(largest))


def _output_under(tolerance: float | None, output: MeasuredOutput) -> Comparison:
    if tolerance is None:
        return output.comparison
    off = output.distances.elements_beyond(tolerance)
    return replace(
        output.comparison,
        matches=not off,
        limit_steps=float(tolerance),
        elements_off=off,
        channels_off=output.distances.channels_beyond(tolerance),
    )


def _layer_under(tolerance: float | None, fault: LayerFault) -> Divergence:
    limit = float(max(fault.divergence.limit_steps, tolerance or 0))
    return replace(
        fault.divergence,
        limit_steps=limit,
        elements_off=fault.distances.elements_beyond(limit),
        channels_off=fault.distances.channels_beyond(limit),
    )


def _capped_limit_warning(output: int) -> CaseWarning:
    return WarningCode.CAPPED_LIMIT.saying(
        f"Output {output}: quantization's own error is so large that the limit was capped at a "
        "quarter of the output's range, so the comparison proves little."
    )
