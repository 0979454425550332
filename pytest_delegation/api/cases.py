"""From a model to a `Result` per case. The plugin, `check` and the command all come here."""

import uuid
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from ..artifacts.folder import write_artifacts
from ..diagnose.causes import with_causes
from ..diagnose.inquire import inquire
from ..diagnose.shrink.find import Part
from ..diagnose.trials import whole_check
from ..engine.case import Case
from ..engine.model import ModelUnderTest
from ..engine.resources import Resources
from ..isolation.blame import our_bugs_named
from ..isolation.global_state import global_state_restored
from ..records.errors import DelegationSetupError
from ..records.policy import Policy
from ..records.result import Result
from ..records.settings import Inquiry, Settings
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
    inquiry: Inquiry,
    artifacts: Path | None = None,
    against_baseline: Callable[[Result], Result] | None = None,
) -> Result:
    with our_bugs_named(), global_state_restored():
        keep_files = artifacts is not None
        result, evaluation = whole_check(model, case, policy, resources, keep_files=keep_files)
        # After a crash or a time-out, a second lowering that passes would prove nothing.
        # What quantization loses does not depend on layout or batch size.
        if result.status not in ("delegated", "degraded") and not evaluation.transient:
            result = with_causes(result, model, case, policy, resources)
        part = None
        if result.status != "delegated":
            result, part = inquire(result, model, case, policy, resources, inquiry)
        if result.status != "delegated" and resources.had_timeout and not result.reused:
            result = replace(result, warnings=(*result.warnings, _AFTER_TIMEOUT))
        if against_baseline:
            result = against_baseline(result)
        if artifacts and part:
            _write_part(artifacts, part, resources)
        elif artifacts:
            write_artifacts(artifacts, evaluation.files, model, case, result)
        return replace(result, artifacts=artifacts.name if artifacts else None)


def _write_part(folder: Path, part: Part, resources: Resources) -> None:
    """Nothing of the rest of the model, so that the folder can go into a bug report."""
    result, evaluation = whole_check(part.model, part.case, part.policy, resources, keep_files=True)
    result = replace(result, shrunk=part.described)
    write_artifacts(folder, evaluation.files, part.model, part.case, result)


def run_plan(
    request: Request,
    plan: Plan,
    settings: Settings,
    inquiry: Inquiry,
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
            yield run_case(model, case, plan.policy, resources, inquiry, artifacts(case))
