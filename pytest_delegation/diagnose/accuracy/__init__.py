"""The strategy that changes the quantizer, to get back the accuracy that quantization took."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence

from ...backends.target import SuggestsSettings
from ...checks.accuracy.limits import is_poor_anyway, shortfalls
from ...core.faults import Status
from ...core.options import DEFAULT_MIN_SQNR, SOUND_SQNR
from ...core.result import Fix, Result
from ...execute.graphs.exported import is_quantized, short_name
from ...execute.graphs.quantization import rounded_layers
from ...model.data import spread
from ...model.model import Method
from ..failure import FailedCase
from ..search import Search
from .plans import Plan, Plans, QuantizerStep
from .trials import MeasuredPlan, QuickTrials
from .widths import Tensors, Widening, narrow_layers, widen_all, worth_widening

_EVEN = QuantizerStep("even out channels", "even_out_channels(quantizer, samples)")
_INPUTS = QuantizerStep("even out the inputs", "even_out_inputs(quantizer, samples)")
_BIAS = QuantizerStep("correct biases", "correct_biases(quantizer, samples)")
_LEVEL = QuantizerStep("level the inputs of layer norms", "level_norm_inputs(quantizer)")
_CLAMP = QuantizerStep("clamp earlier", "clamp_earlier(quantizer)")
_MIN_MAX = QuantizerStep("min-max observers", "observe_with(quantizer, MinMaxObserver)")
_PERCENTILE = QuantizerStep("percentile observers", "observe_with(quantizer, PercentileObserver)")
_OBSERVERS = [_MIN_MAX, _PERCENTILE]
_FLOORS = [
    QuantizerStep(f"a floor of 2**-{n}", f"lower_the_floor(quantizer, 2**-{n})") for n in (20, 28)
]

# A step that gains less is not worth its code.
_GAIN_DB = 1.0
# The fewest tensors would only just pass, and fail after the next training.
_MARGIN_DB = 1.0
_RANKING_SAMPLES = 4
# A model with more layers lowers so slowly that one fix which costs next to nothing is enough.
_MANY_LAYERS = 60
_FREE = 1.05


def accuracy_fixes(failed: FailedCase, search: Search) -> list[Fix]:
    if _has_a_coarse_norm(failed):
        # PyTorch computes the table's function exactly, so no quick trial would show this fault.
        fix = search.try_candidate(Plans(failed).candidate((_LEVEL,), "accuracy", _is_accurate))
        return [fix] if fix else []
    if not _has_a_quantizer_to_change(failed) or (failed.is_large and search.has_a_pass):
        return []
    plans = Plans(failed)
    quick = QuickTrials(failed, plans, search)
    # A function that trains with quantization, or converts in another way, shows no quantizer.
    if (plans.watched and not plans.watched.quantizer) or (start := quick.run(())) is None:
        return []
    planner = Planner(failed, quick, start, plans.method)
    fixes: dict[Plan, Fix] = {}
    cycles = failed.result.estimates.cycles if failed.result.estimates else 0
    is_large = len(rounded_layers(start.graph)) > _MANY_LAYERS

    def check(plan: Plan) -> Fix | None:
        if not plan or plan in fixes:
            return None
        if fix := search.try_candidate(plans.candidate(plan, "accuracy", _is_accurate)):
            fixes[plan] = fix
        return fix

    for trial in planner.reaching():
        fix = check(trial.plan)
        is_free = fix and fix.status == Status.DELEGATED and (fix.cycles or 0) <= _FREE * cycles
        if is_large and is_free:
            break
    if not any(fix.helps for fix in fixes.values()):
        # What was enough in PyTorch can only have failed by lowering wrongly, as 16 bits may.
        check(planner.nearest(with_sixteen_bits=not fixes))
    return sorted(fixes.values(), key=_rank)


def _has_a_quantizer_to_change(failed: FailedCase) -> bool:
    """A model that came converted has none."""
    result = failed.result
    is_quantizers = result.status == Status.DEGRADED and not is_poor_anyway(result)
    # A quick trial calibrates one method alone, and does not follow its buffers.
    is_in_order = failed.model.has_named_methods or failed.method.state or result.state
    has_buffers = is_in_order and any(op.buffer for op in result.cpu_ops)
    return is_quantizers and not is_quantized(failed.program) and not has_buffers


def _has_a_coarse_norm(failed: FailedCase) -> bool:
    """Whether the table of a layer norm's rsqrt has too few entries for its range."""
    layer = failed.result.wrong_layer
    is_rsqrt = layer is not None and layer.op.startswith("aten.rsqrt")
    return is_rsqrt and _has_layer_norms(failed) and not is_quantized(failed.program)


def _has_layer_norms(failed: FailedCase) -> bool:
    return any(short_name(node) == "layer_norm" for node in failed.program.graph.nodes)


def _is_accurate(result: Result) -> bool:
    return result.status in (Status.DELEGATED, Status.OVER_BUDGET)


def _rank(fix: Fix) -> tuple[bool, bool, bool, int]:
    return fix.status.is_broken, not fix.helps, fix.status != Status.DELEGATED, fix.cycles or 0


class Planner:
    """Chooses the plans to try, from what the quick trials so far have given."""

    def __init__(
        self, failed: FailedCase, quick: QuickTrials, start: MeasuredPlan, method: Method
    ) -> None:
        self._failed, self._quick, self._start, self._method = failed, quick, start, method
        self._limits = failed.case.options.accuracy_limits
        self._aim = dict(self._limits)
        # The default limit only catches ruin. A fix for it should make the model sound.
        missed = [each.name for each in failed.result.shortfalls]
        if (
            "min_sqnr" in missed
            and self._limits.get("min_sqnr", DEFAULT_MIN_SQNR) == DEFAULT_MIN_SQNR
        ):
            self._aim["min_sqnr"] = SOUND_SQNR

    def nearest(self, *, with_sixteen_bits: bool) -> Plan:
        """The plan that got furthest. It is empty if none gained anything."""
        best = self._start
        for trial in sorted(filter(None, self._quick.done.values()), key=lambda t: len(t.plan)):
            if with_sixteen_bits or not any(step.widens for step in trial.plan):
                is_enough, was_enough = _meets(trial, self._limits), _meets(best, self._limits)
                if (is_enough, trial.score) >= (was_enough, best.score + _GAIN_DB):
                    best = trial
        return best.plan

    def reaching(self) -> Iterator[MeasuredPlan]:
        """The trials that deserve the whole check, the likely cheapest first."""
        steps = (*self._per_channel(), _CLAMP, _LEVEL, *_FLOORS, _EVEN, _BIAS, *_OBSERVERS)
        free = self._improved(self._start, steps)
        if is_enough := _meets(free, self._aim):
            yield free
        target = self._failed.case.target
        if not isinstance(target, SuggestsSettings) or not narrow_layers(self._start):
            return
        # 16 bits alone are a choice beside the free steps, and else come on top of them.
        everywhere = widen_all(target.sixteen_bits)
        # An observer that clips is right for 256 steps, and may be wrong for more.
        kept = [] if is_enough else [step for step in free.plan if step not in _OBSERVERS]
        if _has_layer_norms(self._failed) and _LEVEL not in kept:
            # Without it, a 16-bit rsqrt looks right in PyTorch, and is often lowered wrongly.
            kept.append(_LEVEL)
        if (wide := self._quick.run((*kept, everywhere))) is None:
            return
        wide = self._improved(wide, (*_FLOORS, _INPUTS, _BIAS, _EVEN, *_OBSERVERS))
        if is_enough and set(free.plan) <= set(wide.plan):
            # The 16 bits would only add to the cost.
            return
        # Where the aim is out of reach, a plan can still meet the user's limits.
        aim = self._aim if _meets(wide, self._aim) or is_enough else self._limits
        if not _meets(wide, aim):
            return
        if aim != self._aim:
            if _meets(free, aim):
                yield free
            aim = {**aim, "min_sqnr": max(DEFAULT_MIN_SQNR, wide.score - 3 * _MARGIN_DB)}
        others = tuple(step for step in wide.plan if step != everywhere)
        if (narrow := self._quick.run(others)) and narrow.meters:
            widening = Widening(narrow, target.sixteen_bits, can_name_nodes=target.can_name_nodes())
            if fewest := self._fewest(narrow, widening, _with_margin(aim, wide)):
                yield fewest
        yield wide

    def _per_channel(self) -> list[QuantizerStep]:
        traits = self._failed.case.target.traits
        if traits.per_channel_code and traits.quantizer_code:
            step = QuantizerStep(
                "weights per channel", traits.per_channel_code, traits.quantizer_code[:1]
            )
            # That config has 8-bit activations.
            if self._start.has_weights_with_one_scale and narrow_layers(self._start):
                return [step]
        return []

    def _improved(self, trial: MeasuredPlan, steps: Sequence[QuantizerStep]) -> MeasuredPlan:
        """Add each step that gains something, until it is enough."""
        for step in steps:
            if _meets(trial, self._aim):
                break
            if step in trial.plan or not self._can_help(step, trial):
                continue
            rivals = _FLOORS if step in _FLOORS else _OBSERVERS if step in _OBSERVERS else []
            tried = self._quick.run((*(each for each in trial.plan if each not in rivals), step))
            if tried and (tried.score >= trial.score + _GAIN_DB or _meets(tried, self._aim)):
                trial = tried
        return trial

    def _can_help(self, step: QuantizerStep, trial: MeasuredPlan) -> bool:
        if step in _FLOORS:
            return trial.has_scale_at_floor
        if step == _CLAMP:
            from .quantizer_passes import source_of_clamp

            return any(map(source_of_clamp, self._failed.program.graph.nodes))
        if step == _LEVEL:
            return _has_layer_norms(self._failed)
        # With one sample, these would only learn that sample by heart.
        return step not in (_BIAS, _PERCENTILE) or self._method.calibration is not None

    def _fewest(
        self, narrow: MeasuredPlan, widening: Widening, aim: Mapping[str, float]
    ) -> MeasuredPlan | None:
        """The calibration data ranks the tensors. The judged data says how many it takes."""
        reached: list[MeasuredPlan] = []

        def enough_of(ordered: Sequence[Tensors]) -> Sequence[Tensors]:
            def is_enough(count: int) -> bool:
                trial = self._quick.run((*narrow.plan, widening.only(ordered[:count])))
                if trial is None or not _meets(trial, aim):
                    return False
                reached.append(trial)
                return True

            return ordered[: bisect_left(range(1, len(ordered)), True, key=is_enough) + 1]

        samples = spread(self._method.calibration_samples(), _RANKING_SAMPLES)
        ranked = worth_widening(
            narrow,
            [sample for _, sample in samples],
            aim.get("min_sqnr", SOUND_SQNR),
            self._failed.result.layers,
            self._failed.session.root,
        )
        chosen = enough_of(ranked)
        # Some came early only because they are cheap. In a large model, they stay.
        if not self._failed.is_large:
            enough_of(sorted(chosen, key=lambda tensors: -tensors.noise))
        return reached[-1] if reached else None


def _meets(trial: MeasuredPlan, limits: Mapping[str, float]) -> bool:
    return not shortfalls(trial.accuracy, limits)


def _with_margin(aim: Mapping[str, float], best: MeasuredPlan) -> Mapping[str, float]:
    least = aim.get("min_sqnr")
    if least is None or best.score < least + 2 * _MARGIN_DB:
        return aim
    return {**aim, "min_sqnr": least + _MARGIN_DB}
