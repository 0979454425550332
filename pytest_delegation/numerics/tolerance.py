"""What a comparison of numbers means under the user's tolerance, or under the default limits."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ..findings import (
    AgainstModel,
    Comparison,
    Distances,
    Divergence,
    Findings,
    LayerFault,
    MeasuredLayers,
    MeasuredOutput,
    Measurement,
    Numerics,
)
from ..options import SOUND_SQNR
from ..wording import in_method

if TYPE_CHECKING:
    from torch import Tensor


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
            findings = findings.with_warnings(
                *in_method(name if findings.methods else None, warnings)
            )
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
    return Numerics(
        runner=measurement.runner,
        matches=not worst.is_fault and fault is None,
        max_steps=worst.max_steps,
        limit_steps=worst.limit_steps,
        sqnr_db=measurement.sqnr_db,
        comparisons=comparisons,
        layers_compared=divergence.layers_before + 1 if divergence else measurement.layers.compared,
        layers_total=measurement.layers.total,
        first_divergence=divergence,
    )


def first_fault(layers: MeasuredLayers, tolerance: float | None) -> LayerFault | None:
    """The earliest wrong layer, on the sample on which it is worst."""
    left = ([f for f in each if f.tolerated_from > (tolerance or 0)] for each in layers.faults)
    first = [faults[0] for faults in left if faults]
    return min(first, key=lambda f: (f.position, -f.divergence.max_steps), default=None)


def distances_of(steps: "Tensor") -> Distances:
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


def _capped_limit_warning(output: int) -> str:
    return (
        f"Output {output}: quantization's own error is so large that the limit was capped at a "
        "quarter of the output's range, so the comparison proves little."
    )
