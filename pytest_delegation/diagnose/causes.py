"""Blame the layout or the batch size, but only after a lowering without it has passed."""

import math
from dataclasses import replace

from ..engine import pipeline
from ..engine.case import Case
from ..engine.model import ModelUnderTest
from ..engine.resources import Resources
from ..gate.verdict import judge
from ..inputs.example import Inputs
from ..records.errors import DelegationSetupError, InternalError
from ..records.policy import Policy
from ..records.result import Findings, Result


def with_causes(
    failure: Result, model: ModelUnderTest, case: Case, policy: Policy, resources: Resources
) -> Result:
    # The question is about the other faults, which a loss of accuracy must not hide.
    policy = replace(policy, accuracy_limits={"min_sqnr": -math.inf})
    policy = policy.with_budgets(case.target.budgets)
    model = replace(model, metric=None)

    def passes(model: ModelUnderTest, case: Case) -> bool | None:
        try:
            variant = pipeline.evaluate(model, case, resources)
        except InternalError:
            raise
        except DelegationSetupError:
            return None
        # No conclusion follows from a crash, or from an input that the model itself refuses.
        if variant.transient or (_fails_eagerly(variant.findings) and not _fails_eagerly(failure)):
            return None
        target = case.target
        result = judge(variant.findings, policy, target=target.id, device=target.device)
        return result.status == "delegated"

    layout_is_cause: bool | None = False
    best = case.target.best_layout
    if failure.inputs != model.example.in_layout(best).describe():
        layout_is_cause = passes(model, replace(case, layout=best))
    batch_one_passes = None
    # Export takes a size of 1 for a constant, so it proves nothing about a dynamic batch.
    is_dynamic = any(0 in dims for dims in model.on(case.target).dynamic_dims)
    if (model.example.batch_size or 1) > 1 and not is_dynamic:
        batch_one_passes = passes(model.with_inputs(Inputs.first_row), case)
    return replace(failure, layout_is_cause=layout_is_cause, batch_one_passes=batch_one_passes)


def _fails_eagerly(findings: Findings) -> bool:
    return findings.error is not None and findings.error.stage == "eager"
