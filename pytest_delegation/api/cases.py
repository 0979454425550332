"""One check from the user's objects to a verdict. It knows nothing of pytest."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..artifacts.folder import write_artifacts
from ..engine.case import Case
from ..engine.eager import require_callable
from ..engine.job import Evidence, Job
from ..engine.pipeline import Outcome, examine
from ..engine.resources import Resources
from ..gate.verdict import judge
from ..inputs.calibration import spooled
from ..inputs.example import Inputs
from ..isolation.global_state import global_state_restored
from ..records.errors import DelegationSetupError
from ..records.policy import Policy
from ..records.recipe import Recipe
from ..records.result import Findings, Result

_AFTER_TIMEOUT = (
    "pytest-timeout stopped an earlier test in this process, which can leave PyTorch broken. "
    "Run this test alone to confirm the failure."
)


def check(
    model: Any,
    inputs: object,
    *,
    kwargs: Mapping[str, Any] | None,
    calibration: object,
    recipe: Recipe,
    case: Case,
    policy: Policy,
    resources: Resources,
    artifacts: Path | None,
) -> Result:
    with global_state_restored():
        recipe.require_valid()
        example = Inputs.of(inputs, kwargs)
        require_callable(model, example)
        example.require_usable()
        case.target.require_ready(resources.child)
        with spooled(calibration, model, example) as samples:
            job = Job(
                model=model,
                given_example=example,
                given_calibration=samples,
                recipe=recipe,
                target=case.target,
                layout=case.layout,
                numerics=case.numerics,
                tolerance=case.tolerance,
            )
            evidence = Evidence() if artifacts else None
            outcome = examine(job, resources, evidence)
            result = _judged(outcome, job, policy)
            # After a crash or a time-out, a second lowering that passes would prove nothing.
            if result.status != "delegated" and not outcome.transient:
                result = _with_causes(result, job, policy, resources)
            if result.status != "delegated" and resources.had_timeout and not result.reused:
                result = replace(result, warnings=(*result.warnings, _AFTER_TIMEOUT))
            if artifacts and evidence:
                write_artifacts(artifacts, evidence, job, result)
                result = replace(result, artifacts=artifacts.name)
            return result


def _judged(outcome: Outcome, job: Job, policy: Policy) -> Result:
    result = judge(
        outcome.findings, policy, target=job.target.id, device=job.target.device, layout=job.layout
    )
    model = type(job.model).__name__
    return replace(result, model=model, inputs=job.example().describe(), reused=outcome.reused)


def _with_causes(result: Result, job: Job, policy: Policy, resources: Resources) -> Result:
    """Blame the layout or the batch size only after a lowering without it has passed."""

    def passes(variant: Job) -> bool | None:
        try:
            outcome = examine(variant, resources)
        except DelegationSetupError:
            return None
        # A variant that the model refuses, such as batch 1 of an unbatched input, says nothing.
        if outcome.transient or (_fails_eagerly(outcome.findings) and not _fails_eagerly(result)):
            return None
        return _judged(outcome, variant, policy).status == "delegated"

    canonical = all(tensor.is_canonical for tensor in result.inputs)
    batch = job.given_example.batch_size or 1
    return replace(
        result,
        layout_is_cause=False if canonical else passes(replace(job, layout="contiguous")),
        batch_one_passes=passes(replace(job, first_row_only=True)) if batch > 1 else None,
    )


def _fails_eagerly(findings: Findings) -> bool:
    return findings.error is not None and findings.error.stage == "eager"
