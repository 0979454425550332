"""What a comparison measured, and what that means under a tolerance.

The cache keeps the measurement, so another tolerance needs no other lowering.
"""

from dataclasses import dataclass, replace

from ..records.result import Comparison, Divergence, Numerics
from .distances import Distances


@dataclass(frozen=True)
class MeasuredOutput:
    # By the limit that is derived from quantization's own error.
    comparison: Comparison
    distances: Distances
    limit_was_capped: bool

    def held_to(self, tolerance: float | None) -> Comparison:
        if tolerance is None:
            return self.comparison
        off = self.distances.elements_beyond(tolerance)
        return replace(
            self.comparison,
            matches=not off,
            limit_steps=float(tolerance),
            elements_off=off,
            channels_off=self.distances.channels_beyond(tolerance),
        )


@dataclass(frozen=True)
class LayerFault:
    # The least tolerance under which the search goes on past it.
    tolerated_from: float
    # Of the layer in the walk.
    position: int
    # By the layer's own limit.
    divergence: Divergence
    distances: Distances

    def held_to(self, tolerance: float | None) -> Divergence:
        limit = float(max(self.divergence.limit_steps, tolerance or 0))
        return replace(
            self.divergence,
            limit_steps=limit,
            elements_off=self.distances.elements_beyond(limit),
            channels_off=self.distances.channels_beyond(limit),
        )


@dataclass(frozen=True)
class MeasuredLayers:
    total: int
    # The fewest on any sample, where all faults are tolerated.
    compared: int = 0
    # For each sequence of calls, its first fault under ever wider tolerances.
    faults: tuple[tuple[LayerFault, ...], ...] = ()
    # The samples on which the layers account for all that the program returns.
    covered: tuple[str, ...] = ()

    def first_fault(self, tolerance: float | None) -> LayerFault | None:
        """The earliest layer, on the sample on which it is worst."""
        left = ([f for f in each if f.tolerated_from > (tolerance or 0)] for each in self.faults)
        first = [faults[0] for faults in left if faults]
        return min(first, key=lambda f: (f.position, -f.divergence.max_steps), default=None)


@dataclass(frozen=True)
class Measurement:
    runner: str
    sqnr_db: float | None
    outputs: tuple[MeasuredOutput, ...]
    layers: MeasuredLayers

    def held_to(self, tolerance: float | None) -> Numerics:
        # A tolerance is the user's own limit for the outputs, and holds whatever the layers show.
        covered = self.layers.covered if tolerance is None else ()
        held = (output.held_to(tolerance) for output in self.outputs)
        comparisons = tuple(replace(c, covered_by_layers=c.sample in covered) for c in held)
        worst = max(comparisons, key=lambda c: (c.is_fault, c.max_steps / (c.limit_steps or 1)))
        fault = self.layers.first_fault(tolerance)
        return Numerics(
            runner=self.runner,
            matches=not worst.is_fault and fault is None,
            max_steps=worst.max_steps,
            limit_steps=worst.limit_steps,
            sqnr_db=self.sqnr_db,
            comparisons=comparisons,
            layers_compared=fault.divergence.layers_before + 1 if fault else self.layers.compared,
            layers_total=self.layers.total,
            first_divergence=fault.held_to(tolerance) if fault else None,
        )

    def warnings(self, tolerance: float | None) -> list[str]:
        if tolerance is not None or self.held_to(None).layers_compared:
            return []
        capped = {output.comparison.output for output in self.outputs if output.limit_was_capped}
        return [
            f"Output {index}: quantization's own error is so large that the limit was capped at a "
            "quarter of the output's range, so the comparison proves little."
            for index in sorted(capped)
        ]
