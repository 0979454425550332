"""What is found out about a failure on request: fixes, and the smallest part that fails alike."""

from dataclasses import replace

from ..engine.case import Case
from ..engine.model import ModelUnderTest
from ..engine.resources import Resources
from ..isolation.blame import our_bugs_named
from ..records.errors import InternalError
from ..records.policy import Policy
from ..records.result import Result
from ..records.settings import Inquiry
from .fixes.find import with_fixes
from .shrink.find import Part, smallest_part
from .subject import subject_of


def inquire(
    failure: Result,
    model: ModelUnderTest,
    case: Case,
    policy: Policy,
    resources: Resources,
    inquiry: Inquiry,
) -> tuple[Result, Part | None]:
    wants_fixes, part = inquiry.fixes and not inquiry.is_expected(), None
    if not (wants_fixes or inquiry.shrink):
        return failure, None
    try:
        with our_bugs_named():
            subject = subject_of(failure, model, case, policy, resources, inquiry.scope)
            if subject and inquiry.shrink and (part := smallest_part(subject)):
                failure = replace(failure, shrunk=part.described)
            if subject and wants_fixes:
                failure = with_fixes(failure, subject)
    except InternalError as error:
        # The verdict stands, and is worth more to the user than our traceback alone.
        warning = f"Looking further into the failure crashed. {error}"
        failure = replace(failure, warnings=(*failure.warnings, warning))
    return failure, part
