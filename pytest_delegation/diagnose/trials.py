"""Put a model through the whole check, and its variants within a limit on number and time."""

import time
from dataclasses import replace

from ..engine import pipeline
from ..engine.case import Case
from ..engine.evaluation import Evaluation
from ..engine.model import ModelUnderTest
from ..engine.resources import Resources
from ..gate.accuracy import require_measured
from ..gate.budgets import require_measured_budgets
from ..gate.verdict import judge
from ..records.errors import DelegationSetupError, InternalError
from ..records.policy import Policy
from ..records.result import Result


def whole_check(
    model: ModelUnderTest,
    case: Case,
    policy: Policy,
    resources: Resources,
    *,
    keep_files: bool = False,
) -> tuple[Result, Evaluation]:
    policy = policy.with_budgets(case.target.budgets)
    evaluation = pipeline.evaluate(model, case, resources, keep_files=keep_files)
    if evaluation.findings.accuracy:
        require_measured(evaluation.findings.accuracy, policy.accuracy_limits)
    target, layout = case.target, case.layout
    result = replace(
        judge(evaluation.findings, policy, target=target.id, device=target.device, layout=layout),
        model=model.name,
        inputs=model.example.in_layout(layout).describe(),
        reused=evaluation.reused,
        best_layout=target.best_layout,
    )
    require_measured_budgets(result, policy.budgets)
    return result, evaluation


class Trials:
    def __init__(self, policy: Policy, resources: Resources, *, most: int, seconds: float) -> None:
        # A trial was asked for after the limit, or came to no verdict.
        self.cut_short = False
        self._policy = policy
        self._resources = resources
        self._left = most
        self._deadline = time.monotonic() + seconds

    def check(self, model: ModelUnderTest, case: Case) -> Result | None:
        """None if it cannot be checked, or is not for lack of time."""
        if self.cut_short or not self._left or time.monotonic() > self._deadline:
            self.cut_short = True
            return None
        self._left -= 1
        try:
            result, _ = whole_check(model, case, self._policy, self._resources)
        except InternalError:
            raise
        except DelegationSetupError:
            return None
        self.cut_short = bool(result.error and result.error.inconclusive)
        return None if self.cut_short else result
