"""Hold findings against the policy."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from ..backends.protocol import Target
from ..records.errors import DelegationSetupError
from ..records.result import Budget, CpuOp, Findings, Result, Status

ESTIMATE_BUDGETS = {"max_sram": "sram_bytes", "max_flash": "flash_bytes", "max_cycles": "cycles"}
BUDGETS = ("max_delegates", *ESTIMATE_BUDGETS)


def op_family(op: str) -> str:
    """`aten.mean` for both `aten.mean.dim` and `aten::mean.out`."""
    return ".".join(op.replace("::", ".").split(".")[:2])


def parse_allow(allow: object) -> dict[str, int]:
    example = 'as in allow={"aten.argmax": 1}'
    if not isinstance(allow, Mapping):
        raise DelegationSetupError(f"allow maps each op to the most of it, {example}: {allow!r}.")
    limits: Counter[str] = Counter()
    for op, count in allow.items():
        if not isinstance(op, str) or not re.fullmatch(r"\w+(\.|::)\w+(\.\w+)?", op):
            raise DelegationSetupError(f"allow needs op names with a namespace, {example}: {op!r}.")
        if type(count) is not int or count < 0:
            raise DelegationSetupError(f"allow needs a count for {op}, {example}: {count!r}.")
        limits[op_family(op)] += count
    return dict(limits)


def judge(
    findings: Findings,
    target: Target,
    layout: str | None,
    allow: Mapping[str, int],
    limits: Mapping[str, int],
) -> Result:
    findings = replace(findings, cpu_ops=_mark_allowed(findings.cpu_ops, allow))
    if _falls_back(findings) and findings.error and findings.error.stage == "numerics":
        # A runner often cannot run a split program. The split is the thing to mend.
        warning = f"The numbers were not compared: {findings.error.message.splitlines()[0]}"
        findings = replace(findings, error=None, warnings=(*findings.warnings, warning))
    budgets = _budgets(findings, limits)
    return Result(
        **vars(findings),
        target=target.id,
        device=target.device,
        layout=layout,
        status=_status(findings, budgets),
        allow=dict(allow),
        budgets=budgets,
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
        not findings.delegates
        or bool(findings.methods_without_delegate)
        or not all(op.allowed for op in findings.cpu_ops)
    ) and findings.delegates is not None


def _budgets(findings: Findings, limits: Mapping[str, int]) -> tuple[Budget, ...]:
    figures = {"max_delegates": findings.delegates}
    if findings.estimates:
        figures |= {key: getattr(findings.estimates, of) for key, of in ESTIMATE_BUDGETS.items()}
    return tuple(
        Budget(name=name, limit=limit, figure=figure)
        for name, limit in limits.items()
        if (figure := figures.get(name)) is not None
    )


def _status(findings: Findings, budgets: tuple[Budget, ...]) -> Status:
    if findings.error or findings.delegates is None:
        return "error"
    if _falls_back(findings):
        return "fallback"
    if findings.lost_buffer_updates or (findings.numerics and not findings.numerics.matches):
        return "mismatch"
    if any(budget.excess for budget in budgets):
        return "over_budget"
    return "delegated"
