"""Hold findings against the policy."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from ..records.faults import uses_the_device
from ..records.policy import Policy, op_family
from ..records.result import Budget, CpuOp, Findings, Result, Shortfall, Status
from .accuracy import poor_accuracy_warnings, shortfalls
from .budgets import measured_budgets


def judge(
    findings: Findings, policy: Policy, *, target: str, device: str, layout: str | None = None
) -> Result:
    findings = replace(findings, cpu_ops=_mark_allowed(findings.cpu_ops, policy.allow))
    is_explained = _falls_back(findings) or bool(findings.device_faults)
    if is_explained and findings.error and findings.error.stage == "numerics":
        # Runners often fail on such a program. Report its ops, which are the real fault.
        warning = f"The numbers were not compared: {findings.error.message.splitlines()[0]}"
        findings = replace(findings, error=None, warnings=(*findings.warnings, warning))
    budgets = measured_budgets(findings, policy.budgets)
    missed: tuple[Shortfall, ...] = ()
    if findings.accuracy:
        missed = shortfalls(findings.accuracy, policy.accuracy_limits)
        warnings = poor_accuracy_warnings(findings.accuracy, policy.accuracy_limits)
        findings = replace(findings, warnings=(*findings.warnings, *warnings))
    return Result(
        **vars(findings),
        target=target,
        device=device,
        layout=layout,
        status=_status(findings, missed, budgets),
        allow=dict(policy.allow),
        budgets=budgets,
        shortfalls=missed,
    )


def _mark_allowed(ops: tuple[CpuOp, ...], allow: Mapping[str, int]) -> tuple[CpuOp, ...]:
    left = Counter(allow)
    marked = []
    for op in ops:
        marked.append(replace(op, allowed=left[op_family(op.op)] > 0))
        left[op_family(op.op)] -= 1
    return tuple(marked)


def _falls_back(findings: Findings) -> bool:
    return (
        not uses_the_device(findings)
        or bool(findings.methods_without_delegate)
        or not all(op.allowed for op in findings.cpu_ops)
    ) and findings.delegates is not None


def _status(
    findings: Findings, missed: tuple[Shortfall, ...], budgets: tuple[Budget, ...]
) -> Status:
    if findings.error or findings.delegates is None:
        return "error"
    if _falls_back(findings):
        return "fallback"
    lost_state = findings.lost_buffer_updates or findings.lost_initial_values
    if (
        findings.device_faults
        or lost_state
        or (findings.numerics and not findings.numerics.matches)
    ):
        return "mismatch"
    if missed:
        return "degraded"
    if any(budget.excess for budget in budgets):
        return "over_budget"
    return "delegated"
