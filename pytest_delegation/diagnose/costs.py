"""The strategy for a budget that is exceeded, or a figure that is to be as small as it can be.

It changes settings, alone and combined. Most of its trials compile a lowered graph again, which
takes a fraction of a whole check, and each of them runs the commands that come of it.
"""

from dataclasses import dataclass, replace

from ..backends.target import HasSchedules, Schedule
from ..core.faults import Status
from ..core.figures import BUDGET_FIGURES, all_figures
from ..core.options import MINIMIZED
from ..core.result import Fix, Proposal, Result
from ..execute.graphs.exported import is_quantized
from .code import ScriptStep
from .failure import FailedCase
from .inputs import layout_step
from .search import IN_THE_CHECK, IN_THE_MARKER, Candidate, Search
from .source.cheaper import cheaper_forms

_IN_BOTH = "Put the first line in the marker, and the second among the arguments of the check"
_OF_MEMORY = {"ram_bytes", "scratch_bytes", "sram_bytes", "dram_bytes"}
_OF_TIME = {"cycles", "milliseconds"}
# A figure has to fall by this share, for a change to be worth making.
_LEAST_GAIN = 0.005
# Cycles within this share of each other count as the same price.
_SAME_PRICE = 0.05
_BISECTIONS = 3


@dataclass(frozen=True)
class Settings:
    """What one trial changes."""

    integer_io: bool = False
    layout: str | None = None
    schedule: Schedule | None = None
    # The name of a larger device.
    device: str | None = None
    cheaper_ops: bool = False

    @property
    def effort(self) -> int:
        """The firmware has to follow a change of the interface, and nobody a flag."""
        return 2 * (self.integer_io + bool(self.layout) + self.cheaper_ops) + bool(self.schedule)


def cost_fixes(failed: FailedCase, search: Search) -> list[Fix]:
    """The cheapest change that is enough comes first, or else the one that comes nearest."""
    is_wanted = failed.result.status == Status.OVER_BUDGET or (
        failed.result.passed and failed.case.options.minimize
    )
    # The user's own function has its settings inside it.
    if not is_wanted or failed.model.recipe.lower:
        return []
    trials = CostTrials(failed, search)
    trials.explore()
    return trials.fixes()


class CostTrials:
    def __init__(self, failed: FailedCase, search: Search) -> None:
        self._failed, self._search = failed, search
        self._results: dict[Settings, Result | None] = {Settings(): failed.result}
        self._cheaper: Candidate | None = None
        self._minimized = MINIMIZED.get(failed.case.options.minimize or "")
        exceeded = (BUDGET_FIGURES[each.name] for each in failed.result.budgets if each.excess)
        # The figures that have to fall.
        self._figures = {*exceeded, *filter(None, [self._minimized])}

    def explore(self) -> None:
        """From the quickest trials on. The slow ones are left out once a change is cheap enough."""
        if self._can_take_integers():
            self._tune(Settings(integer_io=True))
        # Floats never take the least RAM, but they may be enough for a budget.
        if not (self._minimized and self._best().integer_io):
            self._tune(Settings())
        if (layout := self._other_layout()) and not self._is_done():
            self._tune(replace(self._best(), layout=layout, schedule=None))
        if self._figures & (_OF_MEMORY | _OF_TIME) and not self._is_done():
            self._try_cheaper_ops()
        target = self._failed.case.target
        # A simulator and its runner are built for one NPU.
        can_change = (
            isinstance(target, HasSchedules) and self._failed.case.options.numerics != "fvp"
        )
        if can_change and self._figures & _OF_TIME and not self._has_passed(self._best()):
            assert isinstance(target, HasSchedules)
            nearest = self._best()
            for device in target.larger_devices():
                if any(self._has_passed(replace(s, device=device)) for s in (Settings(), nearest)):
                    break

    def _tune(self, base: Settings) -> None:
        """Try these settings with the compiler's schedules, which trade cycles for memory."""
        as_it_is, target = self._run(base), self._failed.case.target
        if not (as_it_is and as_it_is.estimates and isinstance(target, HasSchedules)):
            return
        if self._figures & _OF_TIME and target.with_schedule("speed"):
            self._run(replace(base, schedule="speed"))
        is_for_size = self._figures - _OF_TIME - {"delegates"}
        if not is_for_size or (as_it_is.passed and not self._minimized):
            return
        smallest = self._run(replace(base, schedule="size")) or as_it_is
        if not (smallest.estimates and self._figures & _OF_MEMORY):
            return
        low, high = smallest.estimates.sram_bytes, as_it_is.estimates.sram_bytes
        room = min(
            (b.limit - b.figure for b in smallest.budgets if _is_of_memory(b.name)), default=0
        )
        if room < 0 or low >= high:
            return
        # Given the same room, the schedule for speed is often quicker than that for size.
        start = low if self._minimized in _OF_MEMORY else min(high, low + int(room))
        if self._has_passed(replace(base, schedule=start)) or not self._minimized:
            return
        for _ in range(_BISECTIONS):
            middle = (low + high) // 2
            low, high = (
                (low, middle)
                if self._has_passed(replace(base, schedule=middle))
                else (middle, high)
            )

    def _can_take_integers(self) -> bool:
        recipe, memory = self._failed.model.recipe, self._failed.result.memory
        has_floats = bool(memory and memory.float_io_bytes) and not recipe.quantized_io
        is_rounded = recipe.quantize or is_quantized(self._failed.program)
        has_quantizer = self._failed.case.target.traits.has_quantizer
        return "ram_bytes" in self._figures and has_floats and is_rounded and has_quantizer

    def _other_layout(self) -> str | None:
        """An NPU computes in channels-last order, and transposes an image that comes in another."""
        failed = self._failed
        has_images = any(len(each.shape) == 4 for each in failed.result.inputs)
        is_other = failed.model.described_in("channels_last") != failed.result.inputs
        is_of_use = self._figures & (_OF_MEMORY | _OF_TIME) and failed.result.estimates
        return "channels_last" if has_images and is_other and is_of_use else None

    def _try_cheaper_ops(self) -> None:
        best = self._best()
        figure = "cycles" if self._figures & _OF_TIME else "sram_bytes"
        if result := self._results[best]:
            self._cheaper = cheaper_forms(self._failed, self._search, result, figure)
        if self._cheaper:
            self._tune(replace(best, cheaper_ops=True, schedule=None))

    def _is_done(self) -> bool:
        best = self._best()
        is_cheap = self._has_passed(best) and self._price(best) == 0
        return is_cheap and self._failed.is_large and not self._minimized

    def _has_passed(self, settings: Settings) -> bool:
        result = self._run(settings)
        return result is not None and result.passed

    def _run(self, settings: Settings) -> Result | None:
        if settings not in self._results:
            self._results[settings] = None
            if candidate := self._candidate(settings):
                model, case, purpose = candidate.model, candidate.case, candidate.proposal.summary
                self._results[settings] = self._search.uncounted_trial(model, case, purpose)
        return self._results[settings]

    def _candidate(self, settings: Settings) -> Candidate | None:
        """None if the target has that schedule already."""
        model, case = self._failed.model, self._failed.case
        summaries, marker, steps = [], [], list[ScriptStep]()
        pasted = None
        if settings.cheaper_ops and self._cheaper:
            model, pasted = self._cheaper.model, self._cheaper.proposal
            summaries.append(pasted.summary)
            steps += self._cheaper.steps or ()
        if settings.integer_io:
            model = model.with_recipe(quantized_io=True)
            summaries.append("integer inputs and outputs")
        if settings.layout:
            case = replace(case, layout=settings.layout)
            summaries.append("channels-last inputs")
            marker.append(f'layouts="{settings.layout}"')
            steps.append(layout_step(model.methods[self._failed.method.name], settings.layout))
        is_scriptable = not (settings.integer_io and case.target.traits.delegates_conversions)
        if settings.schedule or settings.device:
            assert isinstance(case.target, HasSchedules)
            if not (changed := case.target.with_schedule(settings.schedule, settings.device)):
                return None
            case = replace(case, target=changed.target)
            summaries.append(changed.summary)
            marker.append(f"target={changed.code}")
            is_scriptable &= changed.suits_the_board
        lines = [", ".join(marker), "quantized_io=True" * settings.integer_io]
        goes = _IN_BOTH if all(lines) else IN_THE_MARKER if marker else IN_THE_CHECK
        proposal = Proposal(
            strategy="cost",
            summary=", ".join(summaries),
            code="\n".join(filter(None, lines)),
            goes=goes,
        )
        if pasted:
            code = "\n".join(filter(None, [pasted.code, *(f"# And: {x}" for x in lines if x)]))
            proposal = replace(
                proposal, code=code, goes=pasted.goes, definitions=pasted.definitions
            )
        return Candidate(proposal, model, case, steps=tuple(steps) if is_scriptable else None)

    def _best(self) -> Settings:
        return next(each for each in self._ranked() if not each.device)

    def _ranked(self) -> list[Settings]:
        return sorted((each for each, result in self._results.items() if result), key=self._rank)

    def _rank(self, settings: Settings) -> tuple[float, ...]:
        result = self._results[settings]
        assert result is not None
        is_faulty = result.status not in (Status.DELEGATED, Status.OVER_BUDGET)
        excess = sum(budget.excess / budget.figure for budget in result.budgets if budget.excess)
        least = self._share(result, self._minimized) if self._minimized else 0
        nearness = round(excess / _LEAST_GAIN), round(least / _LEAST_GAIN)
        price = self._price(settings), settings.effort, self._share(result, "cycles")
        return is_faulty, not result.passed, bool(settings.device), *nearness, *price

    def _price(self, settings: Settings) -> int:
        result = self._results[settings]
        return max(0, int((self._share(result, "cycles") - 1) / _SAME_PRICE)) if result else 0

    def _share(self, result: Result, figure: str) -> float:
        """The figure, as a share of what it was."""
        before, after = (all_figures(each).get(figure) for each in (self._failed.result, result))
        return after / before if before and after is not None else 1

    def fixes(self) -> list[Fix]:
        fixes = []
        ranked = self._ranked()
        for position, settings in enumerate(ranked):
            candidate, result = self._candidate(settings), self._results[settings]
            if settings == Settings() or candidate is None or result is None:
                continue
            gains = any(self._share(result, each) < 1 - _LEAST_GAIN for each in self._figures)
            is_sound = result.status in (Status.DELEGATED, Status.OVER_BUDGET)
            helps = is_sound and (gains or (result.passed and not self._minimized))
            if helps and position < ranked.index(Settings()) and not self._search.kept:
                self._search.keep(candidate, result)
            fixes.append(self._search.fix_of(candidate.proposal, result, helps=helps))
        return fixes


def _is_of_memory(budget: str) -> bool:
    return BUDGET_FIGURES[budget] in _OF_MEMORY
