"""The list of checks. Each takes a `Build` and the findings so far, and returns them with its own.

A check passes over a build that it does not apply to. `verdict.py` turns the findings into faults.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..build.producers import Build
from ..core.errors import StageFailure
from ..core.findings import Findings
from .costs import check_memory
from .firmware import check_firmware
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
    check_firmware,
)


def measure_again(build: Build, earlier: Findings) -> Findings:
    """For a graph that was only compiled anew. It computes what it did, and is as accurate."""
    findings = measure(build, [check for check in CHECKS if check is not check_numerics])
    for method in earlier.methods:
        findings = findings.with_method(method.name, accuracy=method.accuracy)
    return replace(findings, measurements=earlier.measurements, accuracy=earlier.accuracy)


def measure(build: Build, checks: Sequence[Check] = CHECKS) -> Findings:
    """A stage that fails ends the list. Its error is a finding like those before it.

    `check_accuracy` and `check_metric` are not in the list, since they need no lowering: they also
    follow a failure of lowering, and findings from the cache.
    """
    findings = Findings()
    try:
        for check in checks:
            findings = check(build, findings)
    except StageFailure as failure:
        findings = findings.with_error(failure.error)
    return findings.with_warnings(*build.warnings)
