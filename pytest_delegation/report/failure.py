"""The text of one failure: what, where, why, and what to do."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from textwrap import indent

from ..records.faults import (
    faults_to_mend,
    target_has_delegates,
    unwanted_ops,
    uses_the_device,
    wrong_layer,
)
from ..records.figures import lacks_entry
from ..records.result import CpuOp, Result
from .advice import untried_advice
from .budgets import exceeded_budgets
from .causes import batch_cause, layout_cause
from .degraded import degradation, is_ruined
from .fixes import nothing_runs, tried_fixes
from .mismatch import mismatches
from .regressed import regression
from .shrunk import shrinking
from .wording import counted, indented

_MAX_GROUPS = 6
_MAX_PLACES = 3
_MAX_FLOW_PARTS = 9


def describe_failure(result: Result) -> str:
    causes = [*_findings(result), shrinking(result), layout_cause(result), batch_cause(result)]
    paragraphs = [*causes, *tried_fixes(result), untried_advice(result), _warnings(result)]
    body = "\n\n".join(indent("\n".join(lines), "  ") for lines in paragraphs if lines)
    return f"{headline(result)}\n\n{body}"


def describe_strict_failure(result: Result) -> str:
    title = f"{result.model} has warnings on {result.target}{_in_layout(result)}"
    lines = [*_warnings(result), "", "Under --delegation-strict, a warning fails its case."]
    return "\n\n".join([title, indent("\n".join(lines), "  ")])


def headline(result: Result) -> str:
    layout = _in_layout(result)
    if lacks_entry(result):
        return f"{result.model} has no entry in the baseline for {result.target}{layout}"
    if result.error and result.error.stage == "internal":
        return f"pytest-delegation crashed on {result.model} for {result.target}{layout}"
    if result.error:
        target = f" for {result.target}" if result.target else ""
        return f"{result.model} failed in stage {result.error.stage}{target}{layout}"
    harm = "is ruined by" if is_ruined(result) else "loses too much to"
    problems = {
        "fallback": "is not fully delegated to"
        if target_has_delegates(result)
        else "is not fully optimized for",
        "mismatch": "would not work on" if result.device_faults else "computes wrong numbers on",
        "degraded": f"{harm} quantization for",
        "over_budget": "is over budget on",
        "regressed": "is worse than its baseline on",
    }
    return f"{result.model} {problems[result.status]} {result.target}{layout}"


def _in_layout(result: Result) -> str:
    return f" (layout: {result.layout})" if result.layout else ""


def failure_identity(result: Result) -> object:
    """Equal for failures that need to be read only once, whatever their layouts."""
    comparisons = result.numerics.comparisons if result.numerics else ()
    layer = wrong_layer(result)
    against = result.baseline if result.status == "regressed" else None
    return (
        (result.model, result.target, result.status, result.error, result.layout_is_cause),
        unwanted_ops(result),
        faults_to_mend(result),
        frozenset(comparison.output for comparison in comparisons if comparison.is_fault),
        layer and (layer.op, layer.module, layer.source),
        tuple(budget for budget in result.budgets if budget.excess),
        tuple(missed.name for missed in result.shortfalls),
        (result.lost_buffer_updates, result.lost_initial_values),
        against and (against.command, against.worse),
    )


def signature(result: Result) -> str:
    """`KeywordSpotter (1, 1, 49, 10)`: the class and the input shapes that were checked."""
    shapes = ", ".join(str(tensor.shape) for tensor in result.inputs)
    return f"{result.model or ''} {shapes}".strip()


def _findings(result: Result) -> Iterator[list[str]]:
    if error := result.error:
        yield error.message.splitlines()
        if error.source:
            yield [f"at {error.source}", *indented([error.source_line])]
    unwanted = unwanted_ops(result)
    if result.status == "fallback" or unwanted:
        yield [_flow(result), *_without_delegate(result)]
        yield list(_cpu_ops(unwanted))
        yield _allowances(result)
    yield from mismatches(result)
    yield from degradation(result)
    yield from exceeded_budgets(result)
    yield from regression(result)


def _flow(result: Result) -> str:
    parts = []
    rest = "CPU" if target_has_delegates(result) else "fallback"
    for kind, nodes in groupby(n.kind for n in result.graph if n.kind not in ("input", "output")):
        count = len(list(nodes))
        if kind == "delegate":
            parts += [str(result.device)] * count
        else:
            parts.append(f"{rest if kind == 'cpu' else result.device} ({counted(count, 'op')})")
    if len(parts) > _MAX_FLOW_PARTS:
        taken = (
            f"{result.delegates} delegates"
            if target_has_delegates(result)
            else f"{result.optimized_ops} optimized"
        )
        parts = [*parts[:4], f"... ({taken} and {len(result.cpu_ops)} {rest} ops in all)"]
    return " -> ".join(parts) or "CPU"


def _without_delegate(result: Result) -> list[str]:
    lacking = "delegate" if target_has_delegates(result) else "optimized kernel"
    if not uses_the_device(result):
        return [f"The program has no {lacking}: {nothing_runs(result)}."]
    return [f"The method {name} has no {lacking}." for name in result.methods_without_delegate]


def _cpu_ops(ops: Sequence[CpuOp]) -> Iterator[str]:
    groups: dict[object, list[CpuOp]] = {}
    for op in ops:
        groups.setdefault((op.op, op.decomposed_from), []).append(op)
    for alike in list(groups.values())[:_MAX_GROUPS]:
        first = alike[0]
        name = first.op if len(alike) == 1 else f"{first.op} x{len(alike)}"
        places = list({_place(op): op for op in alike}.items())
        yield f"{name}  {places[0][0]}".rstrip()
        yield from indented([places[0][1].source_line])
        yield from indented(f"also {place}" for place, _ in places[1:_MAX_PLACES])
        if len(places) > _MAX_PLACES:
            yield f"    and in {len(places) - _MAX_PLACES} more places"
        if first.decomposed_from:
            yield f"    decomposed from {first.decomposed_from}"
        reasons = list(dict.fromkeys(op.reason for op in alike if op.reason))
        yield from indented(f"reason: {reason}" for reason in reasons[:2])
    rest = Counter(op.op for alike in list(groups.values())[_MAX_GROUPS:] for op in alike)
    if rest:
        yield "and " + ", ".join(f"{op} x{count}" for op, count in rest.items())


def _place(op: CpuOp) -> str:
    method = None if op.method == "forward" else f"method {op.method}"
    return ", ".join(part for part in (op.where, method) if part)


def _allowances(result: Result) -> list[str]:
    allowed = Counter(op.op for op in result.cpu_ops if op.allowed)
    listed = ", ".join(f"{op} x{count}" for op, count in allowed.items())
    return [f"Also on the CPU, and covered by allow: {listed}"] if allowed else []


def _warnings(result: Result) -> list[str]:
    return [f"Warning: {warning}" for warning in result.warnings]
