"""Hold findings against the user's limits, and give the case its status."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING

from .accuracy.limits import poor_accuracy_warnings, require_measured, shortfalls
from .case import Case
from .costs.budgets import measured_budgets, require_measured_budgets
from .findings import CpuOp, Facts, Findings, op_family
from .numerics.tolerance import with_numerics
from .options import Options
from .result import Budget, Result, Shortfall, Status
from .wording import in_method

if TYPE_CHECKING:
    from .model import ModelUnderTest


_MADE_STATIC = (
    "The exported program has dynamic shapes, and {} needs static ones. It was checked at the "
    "size of its inputs: export it without dynamic_shapes to ship that."
)


def judge_case(findings: Findings, model: ModelUnderTest, case: Case) -> Result:
    """The case's result. A limit whose figure was not measured is a setup error, not a pass."""
    target, options = case.target, case.options
    options = replace(options, budgets={**options.budgets, **target.budgets})
    findings = with_numerics(findings, options.tolerance, options.min_sqnr)
    if model.dynamic_dims and not target.traits.takes_dynamic_shapes:
        findings = findings.with_warnings(_MADE_STATIC.format(target.id))
    if findings.accuracy:
        require_measured(findings.accuracies, options.accuracy_limits)
    result = replace(
        judge(findings, options, target=target.id, device=target.traits.device),
        layout=case.layout,
        model=model.name,
        inputs=model.described_in(case.layout),
        best_layout=target.traits.best_layout,
    )
    require_measured_budgets(result, options.budgets)
    return result


def judge(findings: Findings, options: Options, *, target: str, device: str) -> Result:
    findings = replace(findings, cpu_ops=_mark_allowed(findings.cpu_ops, options.allow))
    is_explained = _falls_back(findings) or bool(findings.device_faults)
    if is_explained and findings.error and findings.error.stage == "numerics":
        # Runners often fail on such a program. Report its ops, which are the real fault.
        warning = f"The numbers were not compared: {findings.error.message.splitlines()[0]}"
        findings = replace(findings, error=None).with_warnings(warning)
    budgets = measured_budgets(findings, options.budgets)
    missed: tuple[Shortfall, ...] = ()
    for accuracy in findings.accuracies:
        found = shortfalls(accuracy, options.accuracy_limits)
        missed += tuple(replace(each, method=accuracy.method) for each in found)
        warnings = poor_accuracy_warnings(accuracy, options.accuracy_limits)
        findings = findings.with_warnings(*in_method(accuracy.method, warnings))
    return Result(
        **{each.name: getattr(findings, each.name) for each in fields(Facts)},
        target=target,
        device=device,
        layout=None,
        status=_status(findings, missed, budgets),
        allow=dict(options.allow or {}),
        budgets=budgets,
        shortfalls=missed,
    )


def _mark_allowed(ops: tuple[CpuOp, ...], allow: Mapping[str, int] | None) -> tuple[CpuOp, ...]:
    left = Counter(allow)
    marked = []
    for op in ops:
        marked.append(replace(op, allowed=left[op_family(op.op)] > 0))
        left[op_family(op.op)] -= 1
    return tuple(marked)


def _falls_back(findings: Findings) -> bool:
    if findings.delegates is None:
        return False
    has_cpu_parts = bool(findings.methods_without_delegate or findings.unwanted_ops)
    return has_cpu_parts or not findings.uses_the_device


def _status(
    findings: Findings, missed: tuple[Shortfall, ...], budgets: tuple[Budget, ...]
) -> Status:
    if findings.error or findings.delegates is None:
        return Status.ERROR
    if _falls_back(findings):
        return Status.FALLBACK
    has_wrong_numbers = findings.numerics and not findings.numerics.matches
    has_wrong_file = findings.wrong_run or findings.is_of_another_model
    if findings.device_faults or findings.loses_state or has_wrong_numbers or has_wrong_file:
        return Status.MISMATCH
    if missed:
        return Status.DEGRADED
    if any(budget.excess for budget in budgets):
        return Status.OVER_BUDGET
    return Status.DELEGATED
