"""Find plans that bring the accuracy back, and put the best few through the whole check."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ...accuracy.limits import shortfalls
from ...accuracy.unrounded import rounded_layers
from ...backends.target import SuggestsSettings
from ...inputs.data import spread
from ...options import DEFAULT_MIN_SQNR, SOUND_SQNR
from ...pipeline.own_function import MustWrite
from ...result import Fix, QuickTrial, Result, Status
from ..failure import FailedCase, Trials
from .code import Plan, Step, fix_of, summary_of
from .trials import QuickTrials, Trial
from .widths import Tensors, Widening, narrow_layers, widen_all, worth_widening

_EVEN = Step("even out channels", "even_out_channels(quantizer, samples)")
_INPUTS = Step("even out the inputs", "even_out_inputs(quantizer, samples)")
_BIAS = Step("correct biases", "correct_biases(quantizer, samples)")
_MIN_MAX = Step("min-max observers", "observe_with(quantizer, MinMaxObserver)")
_PERCENTILE = Step("percentile observers", "observe_with(quantizer, PercentileObserver)")
_OBSERVERS = [_MIN_MAX, _PERCENTILE]
_FLOORS = [Step(f"a floor of 2**-{n}", f"lower_the_floor(quantizer, 2**-{n})") for n in (20, 28)]

# A step that gains less is not worth its code.
_GAIN_DB = 1.0
# The fewest tensors would only just pass, and fail after the next training.
_MARGIN_DB = 1.0
_RANKING_SAMPLES = 4
# A model with more layers lowers so slowly that one fix which costs next to nothing is enough.
_MANY_LAYERS = 60
_FREE = 1.05
_MOST_CHECKS = 4
_SECONDS = 300


@dataclass(frozen=True)
class Rescue:
    fixes: tuple[Fix, ...] = ()
    quick_trials: tuple[QuickTrial, ...] = ()
    cut_short: bool = False


def rescue(failed: FailedCase) -> Rescue:
    try:
        quick = QuickTrials(failed)
    except MustWrite:
        return Rescue()
    # A function that trains with quantization, or converts in another way, shows no quantizer.
    start = None if quick.model.own_lowering and not quick.own_quantizer else quick.run(())
    if start is None:
        return Rescue(cut_short=quick.cut_short)
    search = _Search(failed, quick, start)
    checks = Trials(failed, most=_MOST_CHECKS, seconds=_SECONDS)
    fixes: dict[Plan, Fix] = {}
    cycles = failed.result.estimates.cycles if failed.result.estimates else 0
    is_large = len(rounded_layers(start.program)) > _MANY_LAYERS

    def check(plan: Plan) -> Fix | None:
        if not plan or plan in fixes:
            return None
        if result := checks.check(quick.variant(plan), failed.case):
            fixes[plan] = _fix(plan, result, failed)
        return fixes.get(plan)

    for trial in search.reaching():
        fix = check(trial.plan)
        is_free = fix and fix.status == Status.DELEGATED and (fix.cycles or 0) <= _FREE * cycles
        if is_large and is_free:
            break
    if not any(fix.helps for fix in fixes.values()):
        # What was enough in PyTorch can only have failed by lowering wrongly, as 16 bits may.
        check(search.nearest(with_sixteen_bits=not fixes))
    tried = [
        QuickTrial(summary_of(p), t.accuracy.sqnr_db) for p, t in quick.done.items() if p and t
    ]
    ordered = sorted(fixes.values(), key=_rank)
    return Rescue(tuple(ordered), tuple(tried), quick.cut_short or checks.cut_short)


def _rank(fix: Fix) -> tuple[bool, bool, bool, int]:
    return fix.status.is_broken, not fix.helps, fix.status != Status.DELEGATED, fix.cycles or 0


def _fix(plan: Plan, result: Result, failed: FailedCase) -> Fix:
    helps = result.status in (Status.DELEGATED, Status.OVER_BUDGET)
    return replace(
        fix_of(plan, result, failed, helps=helps),
        accuracy=result.accuracy and replace(result.accuracy, worst_layers=(), layers=()),
        changes_quantizer=True,
    )


class _Search:
    def __init__(self, failed: FailedCase, quick: QuickTrials, start: Trial) -> None:
        self._failed, self._quick, self._start = failed, quick, start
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

    def reaching(self) -> Iterator[Trial]:
        """The trials that deserve the whole check, the likely cheapest first."""
        steps = (*self._per_channel(), *_FLOORS, _EVEN, _BIAS, *_OBSERVERS)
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
        if (narrow := self._quick.run(others)) and narrow.tallies:
            widening = Widening(narrow, target.sixteen_bits, can_name_nodes=target.can_name_nodes())
            if fewest := self._fewest(narrow, widening, _with_margin(aim, wide)):
                yield fewest
        yield wide

    def _per_channel(self) -> list[Step]:
        traits = self._failed.case.target.traits
        if traits.per_channel_code and traits.quantizer_code:
            step = Step("weights per channel", traits.per_channel_code, traits.quantizer_code[:1])
            # That config has 8-bit activations.
            if self._start.has_weights_with_one_scale and narrow_layers(self._start):
                return [step]
        return []

    def _improved(self, trial: Trial, steps: Sequence[Step]) -> Trial:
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

    def _can_help(self, step: Step, trial: Trial) -> bool:
        if step in _FLOORS:
            return trial.has_scale_at_floor
        # With one sample, these would only learn that sample by heart.
        return step not in (_BIAS, _PERCENTILE) or self._quick.model.calibration is not None

    def _fewest(self, narrow: Trial, widening: Widening, aim: Mapping[str, float]) -> Trial | None:
        """The calibration data ranks the tensors. The judged data says how many it takes."""
        reached: list[Trial] = []

        def enough_of(ordered: Sequence[Tensors]) -> Sequence[Tensors]:
            def is_enough(count: int) -> bool:
                trial = self._quick.run((*narrow.plan, widening.only(ordered[:count])))
                if trial is None or not _meets(trial, aim):
                    return False
                reached.append(trial)
                return True

            return ordered[: bisect_left(range(1, len(ordered)), True, key=is_enough) + 1]

        samples = spread(self._quick.model.calibration_samples(), _RANKING_SAMPLES)
        ranked = worth_widening(
            narrow,
            [sample for _, sample in samples],
            aim.get("min_sqnr", SOUND_SQNR),
            self._failed.result.layers,
            self._failed.session.root,
        )
        chosen = enough_of(ranked)
        # Some came early only because they are cheap.
        enough_of(sorted(chosen, key=lambda tensors: -tensors.noise))
        return reached[-1] if reached else None


def _meets(trial: Trial, limits: Mapping[str, float]) -> bool:
    return not shortfalls(trial.accuracy, limits)


def _with_margin(aim: Mapping[str, float], best: Trial) -> Mapping[str, float]:
    least = aim.get("min_sqnr")
    if least is None or best.score < least + 2 * _MARGIN_DB:
        return aim
    return {**aim, "min_sqnr": least + _MARGIN_DB}
