"""The strategy for a budget that is exceeded, or a figure that is to be as small as it can be.

It changes settings, alone and combined. Most of its trials compile a lowered graph again, which
takes a fraction of a whole check, and each of them runs the commands that come of it.
"""

import math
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

_IN_BOTH = (
    "Write the first line in the fully_delegated marker, and the second among the arguments of the "
    "check, in place of any key of the same name. A target without a keyword counts as target="
)
_PLACES = ("in the marker, in place of its own", "among the arguments of the check")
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
        if self._figures & _OF_TIME and not self._has_passed(self._best()):
            self._try_larger_devices()

    def _tune(self, base: Settings) -> None:
        """Try these settings with the compiler's schedules, which trade cycles for memory."""
        as_it_is = self._run(base)
        if as_it_is is None or not isinstance(self._failed.case.target, HasSchedules):
            return
        # A schedule that the target has already gives None.
        is_for_speed = self._figures & _OF_TIME
        fastest = (self._run(replace(base, schedule="speed")) if is_for_speed else None) or as_it_is
        is_for_size = self._figures - _OF_TIME - {"delegates"} or _room(fastest) < 0
        if not is_for_size or (fastest.passed and self._minimized not in _OF_MEMORY):
            return
        smallest = self._run(replace(base, schedule="size")) or as_it_is
        if not (smallest.estimates and fastest.estimates) or _room(smallest) < 0:
            return
        low, high = smallest.estimates.sram_bytes, fastest.estimates.sram_bytes
        if self._minimized in _OF_MEMORY:
            self._least_arena(base, low, high)
        elif low + _room(smallest) < high:
            self._run(replace(base, schedule=int(low + _room(smallest))))

    def _least_arena(self, base: Settings, low: int, high: int) -> None:
        """Given the same room, the schedule for speed is often quicker than that for size."""
        if low >= high or self._has_passed(replace(base, schedule=low)):
            return
        for _ in range(_BISECTIONS):
            middle = (low + high) // 2
            if self._has_passed(replace(base, schedule=middle)):
                high = middle
            else:
                low = middle

    def _try_larger_devices(self) -> None:
        case, nearest = self._failed.case, self._best()
        # A simulator and its runner are built for one NPU.
        if not isinstance(case.target, HasSchedules) or case.options.numerics == "fvp":
            return
        for device in case.target.larger_devices():
            if any(self._has_passed(replace(s, device=device)) for s in (Settings(), nearest)):
                return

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
        imports: tuple[str, ...] = ()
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
            imports = changed.imports
            is_scriptable &= changed.suits_the_board
        lines = [", ".join(marker), "quantized_io=True" * settings.integer_io]
        goes = _IN_BOTH if all(lines) else IN_THE_MARKER if marker else IN_THE_CHECK
        proposal = Proposal(
            strategy="cost",
            summary=", ".join(summaries),
            code="\n".join(filter(None, lines)),
            goes=goes,
            definitions=imports,
        )
        if pasted:
            more = (f"# And {place}: {x}" for place, x in zip(_PLACES, lines, strict=True) if x)
            code, definitions = "\n".join([pasted.code, *more]), (*imports, *pasted.definitions)
            proposal = replace(proposal, code=code, goes=pasted.goes, definitions=definitions)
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
            is_nearer = is_sound and position < ranked.index(Settings())
            helps = is_nearer and (gains or (result.passed and not self._failed.result.passed))
            if helps and not self._search.kept:
                self._search.keep(candidate, result)
            fixes.append(self._search.fix_of(candidate.proposal, result, helps=helps))
        return fixes


def _room(result: Result) -> float:
    """How many more bytes of working memory the budgets allow."""
    own = (each for each in result.budgets if BUDGET_FIGURES[each.name] in _OF_MEMORY)
    return min((each.limit - each.figure for each in own), default=math.inf)
