"""One search over candidates. Every strategy makes its trials here, out of one budget."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

from ..build.case import Case
from ..core import progress
from ..core.faults import Status, nothing_runs
from ..core.figures import BUDGET_FIGURES, FIGURES, all_figures, figures_of, missed_limits, shown
from ..core.findings import StageError
from ..core.result import Fix, Proposal, QuickTrial, Result
from ..core.wording import counted
from ..model.model import Model
from .code import ScriptStep

IN_THE_CHECK = (
    "Write this among the arguments of the check, in place of any of the same name, and do the "
    "same in your export script"
)
IN_THE_MARKER = (
    "Write this in the fully_delegated marker, in place of any key of the same name. A target "
    "without a keyword counts as target=. Without pytest, each key is an option of check"
)


@dataclass(frozen=True)
class TrialBudget:
    trials: int
    # No stage of a trial begins later than this after the search has begun.
    seconds: float


@dataclass(frozen=True)
class Candidate:
    """A change: its code for the user, and the model and case that have it."""

    proposal: Proposal
    model: Model
    case: Case
    # Whether the change is worth making, by what the whole check gave with it.
    helps: Callable[[Result], bool] = attrgetter("passed")
    # What an export script does for it, beyond the settings that `model` and `case` show.
    # None if no script can make the change.
    steps: tuple[ScriptStep, ...] | None = None


class Progress(NamedTuple):
    """A candidate that helps, and what the whole check gave with it."""

    candidate: Candidate
    result: Result


class Search:
    """`run_trial` gives None for a model or case that cannot be checked."""

    def __init__(
        self,
        failure: Result,
        run_trial: Callable[[Model, Case], Result | None],
        budget: TrialBudget,
    ) -> None:
        # A trial was asked for beyond the budget, or came to no verdict.
        self.cut_short = False
        # The error, if it was the latter. Another run might then get further.
        self.inconclusive: StageError | None = None
        # What was tried in PyTorch alone, which takes time and is no trial.
        self.quick_trials: list[QuickTrial] = []
        # Whether the whole model has passed with some change.
        self.has_a_pass = False
        # The changes from which an export script could go on.
        self.kept: list[Progress] = []
        self._failure, self._run_trial, self._budget = failure, run_trial, budget
        self._trials = 0
        self._began = time.monotonic()
        self._has_stopped = False

    def has_time(self, share: float = 1) -> bool:
        """Whether less than this share of the budget's time has gone."""
        return time.monotonic() - self._began <= share * self._budget.seconds

    def trial(
        self, model: Model, case: Case, purpose: str, *, is_optional: bool = False
    ) -> Result | None:
        """The whole check, or None. A search is not cut short for lack of an optional trial."""
        self._has_stopped |= self._trials == self._budget.trials
        self._trials += 1
        result = self._within_limits(model, case, purpose)
        self.cut_short |= self._has_stopped and not is_optional
        self.has_a_pass |= bool(result and result.passed)
        return result

    def uncounted_trial(self, model: Model, case: Case, purpose: str) -> Result | None:
        """A few ops, or a graph that is lowered already, are so quick that only time counts."""
        result = self._within_limits(model, case, purpose)
        self.cut_short |= self._has_stopped
        return result

    def trying(self, purpose: str) -> AbstractContextManager[None]:
        """A stage in here raises `OutOfTime` once the search has ended."""
        return progress.trial(f"trying {purpose}", self._began + self._budget.seconds)

    def _within_limits(self, model: Model, case: Case, purpose: str) -> Result | None:
        self._has_stopped |= not self.has_time()
        if self._has_stopped:
            return None
        try:
            with self.trying(purpose):
                result = self._run_trial(model, case)
        except progress.OutOfTime:
            self._has_stopped = True
            return None
        if result and result.error and result.error.inconclusive:
            self._has_stopped, self.inconclusive = True, result.error
            return None
        return result

    def try_candidate(self, candidate: Candidate) -> Fix | None:
        result = self.trial(candidate.model, candidate.case, candidate.proposal.summary)
        if result is None:
            return None
        helps = candidate.helps(result)
        if helps or (not result.is_broken and result.is_more_accurate_than(self._failure)):
            self.keep(candidate, result)
        return self.fix_of(candidate.proposal, result, helps=helps)

    def keep(self, candidate: Candidate, result: Result) -> None:
        if candidate.steps is not None:
            self.kept.append(Progress(candidate, result))

    def fix_of(self, proposal: Proposal, result: Result, *, helps: bool) -> Fix:
        """`result` is what the whole check gave with the proposal."""
        changes_quantizer = proposal.strategy == "accuracy"
        accuracy = result.accuracy if changes_quantizer else None
        return Fix(
            **vars(proposal),
            helps=helps,
            status=result.status,
            layout=str(result.layout),
            remaining=result.fault_summaries,
            cycles=result.estimates.cycles if result.estimates else None,
            ram_bytes=result.memory.ram_bytes if result.memory else None,
            figures=all_figures(result),
            figure=deciding_figure(self._failure, result),
            changes_quantizer=changes_quantizer,
            accuracy=accuracy and replace(accuracy, worst_layers=(), layers=()),
        )


def deciding_figure(failure: Result, tried: Result) -> str | None:
    """What a fix made of the figure by which the model fails."""
    if tried.error:
        return f"error in stage {tried.error.stage}"
    measured = figures_of(tried).measured | {
        BUDGET_FIGURES[b.name]: b.figure for b in tried.budgets
    }
    missed = list(missed_limits(failure))
    if not failure.is_broken and missed and missed[0] in measured:
        return f"{FIGURES[missed[0]].label} {shown(missed[0], measured[missed[0]])}"
    if tried.unwanted_ops:
        return counted(len(tried.unwanted_ops), "CPU op")
    if tried.faults_to_mend:
        return f"{counted(len(tried.faults_to_mend), 'step')} that would not work"
    if tried.numerics and not tried.numerics.matches:
        return f"{counted((tried.wrong_layer or tried.numerics).max_steps, 'step')} off"
    if tried.wrong_run:
        return "compiled wrongly"
    if tried.status == Status.FALLBACK:
        return nothing_runs(tried, tried.device)
    return None if tried.passed else f"status {tried.status}"
