"""The list of checks. Each takes a `Build` and the findings so far, and returns them with its own.

A check passes over a build that it does not apply to. `verdict.py` turns the findings into faults.
"""

from collections.abc import Callable
from dataclasses import replace

from ..build.producers import Build
from ..core.errors import StageFailure
from ..core.findings import Findings
from .costs import check_memory
from .interface import check_interface
from .numerics.outputs import check_numerics
from .numerics.program_run import check_program_run, check_runs_alone
from .placement import check_lowered_graph, check_placement
from .same_model import check_same_model
from .state import check_state

Check = Callable[[Build, Findings], Findings]

CHECKS: tuple[Check, ...] = (
    check_lowered_graph,
    check_placement,
    check_memory,
    check_runs_alone,
    check_interface,
    check_state,
    check_program_run,
    check_numerics,
    check_same_model,
)


def measure(build: Build) -> Findings:
    """A stage that fails ends the list. Its error is a finding like those before it.

    `check_accuracy` and `check_metric` are not in the list, since they need no lowering: they also
    follow a failure of lowering, and findings from the cache.
    """
    findings = Findings()
    try:
        for check in CHECKS:
            findings = check(build, findings)
    except StageFailure as failure:
        findings = findings.with_error(failure.error)
    return replace(findings, warnings=(*build.warnings, *findings.warnings))
