"""From a model to a `Result` per case. The plugin, `check` and the command all come here."""

import uuid
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from ..artifacts.folder import write_artifacts
from ..diagnose.causes import with_causes
from ..engine import pipeline
from ..engine.case import Case
from ..engine.model import ModelUnderTest
from ..engine.resources import Resources
from ..gate.accuracy import require_measured
from ..gate.budgets import require_measured_budgets
from ..gate.verdict import judge
from ..isolation.blame import our_bugs_named
from ..isolation.global_state import global_state_restored
from ..records.errors import DelegationSetupError
from ..records.policy import Policy
from ..records.result import Result
from ..records.settings import Settings
from .plan import Plan
from .prepare import prepared
from .request import Request

_AFTER_TIMEOUT = (
    "pytest-timeout stopped an earlier test in this process, which can leave PyTorch broken. "
    "Run this test alone to confirm the failure."
)


def run_case(
    model: ModelUnderTest,
    case: Case,
    policy: Policy,
    resources: Resources,
    artifacts: Path | None = None,
    against_baseline: Callable[[Result], Result] | None = None,
) -> Result:
    policy = policy.with_budgets(case.target.budgets)
    with our_bugs_named(), global_state_restored():
        evaluation = pipeline.evaluate(model, case, resources, keep_files=artifacts is not None)
        if evaluation.findings.accuracy:
            require_measured(evaluation.findings.accuracy, policy.accuracy_limits)
        target, layout = case.target, case.layout
        result = replace(
            judge(
                evaluation.findings, policy, target=target.id, device=target.device, layout=layout
            ),
            model=model.name,
            inputs=model.example.in_layout(layout).describe(),
            reused=evaluation.reused,
        )
        require_measured_budgets(result, policy.budgets)
        # After a crash or a time-out, a second lowering that passes would prove nothing.
        # What quantization loses does not depend on layout or batch size.
        if result.status not in ("delegated", "degraded") and not evaluation.transient:
            result = with_causes(result, model, case, policy, resources)
        if result.status != "delegated" and resources.had_timeout and not result.reused:
            result = replace(result, warnings=(*result.warnings, _AFTER_TIMEOUT))
        if against_baseline:
            result = against_baseline(result)
        if artifacts:
            write_artifacts(artifacts, evaluation.files, model, case, result)
            result = replace(result, artifacts=artifacts.name)
        return result


def run_plan(
    request: Request,
    plan: Plan,
    settings: Settings,
    *,
    cache: Path | None = None,
    artifacts: Callable[[Case], Path | None] = lambda case: None,
) -> Generator[Result, None, None]:
    """A whole run without pytest. Its child process and temporary files end with it."""
    resources = Resources(
        settings, Path.cwd(), uuid.uuid4().hex, (lambda: cache) if cache else None
    )
    with closing(resources), ExitStack() as open_files:
        try:
            model = open_files.enter_context(prepared(request, plan.cases, resources))
        except DelegationSetupError:
            raise
        except Exception as error:
            # Reading a Dataset or a generator runs the user's code.
            raise DelegationSetupError(
                f"Reading the inputs or data raised {type(error).__name__}: {error}"
            ) from error
        for case in plan.cases:
            yield run_case(model, case, plan.policy, resources, artifacts(case))
