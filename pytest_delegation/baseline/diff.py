"""How two stored runs differ, by the rule that holds a run against its baseline."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from ..figures import FIGURES, Figures, Recorded
from ..result import Change, LayerChange, Status, VersionChange
from ..wording import code, counted, indented, module_name, table_head, table_line, tallied
from .compare import changed_versions, changes_between, grown_layers, uncompared, worse_and_better
from .keys import CaseKey, describe_keys
from .wording import change_cells, change_lines, layer_growth, version_changes

Outcome = Literal["worse", "different", "better", "changed", "removed", "added", "same"]


@dataclass(frozen=True)
class StoredRun:
    """A baseline or a JSON report."""

    entries: Mapping[CaseKey, Recorded]
    # A line on why a case failed. Only a report has them.
    reasons: Mapping[CaseKey, str] = field(default_factory=dict)
    complete: bool = True
    narrowed_to: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class CaseDifference:
    outcome: Outcome
    # None on a side that lacks the case.
    status_before: str | None = None
    status_after: str | None = None
    reason: str | None = None
    changes: tuple[Change, ...] = ()
    worse: tuple[str, ...] = ()
    better: tuple[str, ...] = ()
    more_on_cpu: tuple[str, ...] = ()
    fewer_on_cpu: tuple[str, ...] = ()
    grown_layers: tuple[LayerChange, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Difference:
    cases: Mapping[CaseKey, CaseDifference]
    max_regression: float
    changed_versions: tuple[VersionChange, ...]
    # Figures that only one side has, in a case that passes on both.
    uncompared: tuple[str, ...]
    # These two are those of the newer run.
    complete: bool
    narrowed_to: tuple[str, ...]

    def having(self, outcome: Outcome) -> list[CaseKey]:
        return [key for key, case in self.cases.items() if case.outcome == outcome]


def difference(old: StoredRun, new: StoredRun, max_regression: float) -> Difference:
    cases = {}
    pairs = []
    for key in sorted({*old.entries, *new.entries}, key=lambda key: key.order):
        before, after, reason = old.entries.get(key), new.entries.get(key), new.reasons.get(key)
        if before and after:
            pairs.append((before, after))
            cases[key] = _of_case(before.figures, after.figures, reason, max_regression)
        elif after:
            status = after.figures.status
            cases[key] = CaseDifference(outcome="added", status_after=status, reason=reason)
        elif before:
            cases[key] = CaseDifference(outcome="removed", status_before=before.figures.status)
    versions = (c for a, b in pairs for c in changed_versions(a.versions, b.versions))
    one_sided = {
        name
        for a, b in pairs
        if a.figures.status == b.figures.status == Status.DELEGATED
        for name in uncompared(a.figures, b.figures)
    }
    return Difference(
        cases=cases,
        max_regression=max_regression,
        changed_versions=tuple(dict.fromkeys(versions)),
        uncompared=tuple(name for name in FIGURES if name in one_sided),
        complete=new.complete,
        narrowed_to=new.narrowed_to,
    )


def _of_case(
    before: Figures, after: Figures, reason: str | None, max_regression: float
) -> CaseDifference:
    changes = judged = changes_between(before, after)
    if Status.FALLBACK in (before.status, after.status):
        # The more that falls back, the less the NPU's figures say.
        judged = tuple(change for change in changes if FIGURES[change.figure].unit == "count")
    worse, better = worse_and_better(judged, max_regression, before, after)
    old_ops, new_ops = Counter(before.cpu_ops), Counter(after.cpu_ops)
    if before.delegates is None or after.delegates is None:
        old_ops = new_ops
    outcome: Outcome = "changed" if changes or old_ops != new_ops else "same"
    if before.status != after.status:
        outcome = "different"
        if Status.DELEGATED in (before.status, after.status):
            outcome = "better" if after.status == Status.DELEGATED else "worse"
    elif worse or better:
        outcome = "worse" if worse else "better"
    return CaseDifference(
        outcome=outcome,
        status_before=before.status,
        status_after=after.status,
        reason=reason,
        changes=changes,
        worse=worse,
        better=better,
        more_on_cpu=tuple(new_ops - old_ops),
        fewer_on_cpu=tuple(old_ops - new_ops),
        grown_layers=grown_layers(before, after, worse),
    )


# What `pytest-delegation diff` prints, as text and as Markdown.

_HEADINGS: dict[Outcome, str] = {
    "worse": "Worse",
    "different": "Failing in another way",
    "better": "Better",
    "changed": "Changed within the limit",
    "removed": "Only in the old file",
    "added": "Only in the new file",
}


def render_text(difference: Difference) -> str:
    lines = [_verdict(difference), *_summary(difference)]
    if difference.changed_versions:
        lines.append(f"Tools: {version_changes(difference.changed_versions)}")
    for heading, groups in _sections(difference):
        lines += ["", heading, "-" * len(heading)]
        for place, case in groups:
            facts = [f"{label}: {text}" for label, text in _facts(case)]
            layers = [f"Grew: {name} ({growth})" for name, growth in _layers(case)]
            lines += [place, *indented([*facts, *_marked_changes(case), *layers])]
    return "\n".join(lines) + "\n"


def render_markdown(difference: Difference) -> str:
    summary = _summary(difference)
    if difference.changed_versions:
        summary.append(f"Tools: {code(version_changes(difference.changed_versions))}")
    parts = [f"## {_verdict(difference)}", "\n".join(f"- {line}" for line in summary)]
    for heading, groups in _sections(difference):
        parts.append(f"### {heading}")
        for place, case in groups:
            notes = [f"- {label}: {code(text)}" for label, text in _facts(case)]
            notes += [f"- Grew: {code(name)} ({growth})" for name, growth in _layers(case)]
            parts += [code(place), _table(case), "\n".join(notes)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _verdict(difference: Difference) -> str:
    if worse := difference.having("worse"):
        return f"Delegation diff: {counted(len(worse), 'case')} got worse"
    return f"Delegation diff: {'no regression' if difference.complete else 'partial'}"


def _summary(difference: Difference) -> list[str]:
    names: dict[Outcome, str] = {**_HEADINGS, "same": "unchanged"}
    counts = {name.lower(): len(difference.having(outcome)) for outcome, name in names.items()}
    lines = [
        f"{counted(len(difference.cases), 'case')}: {tallied(counts)}",
        f"Limit: {difference.max_regression:g} %. Sizes are in bytes. Cycles leave out CPU ops.",
    ]
    if not difference.complete:
        lines.append("The new report is partial: its run was interrupted or stopped early.")
    if layouts := ",".join(difference.narrowed_to):
        lines.append(f"The new report's run was narrowed by --delegation-layouts={layouts}.")
    if difference.uncompared:
        labels = ", ".join(FIGURES[name].label for name in difference.uncompared)
        lines.append(f"Not compared where only one file has it: {labels}")
    return lines


def _sections(difference: Difference) -> Iterator[tuple[str, list[tuple[str, CaseDifference]]]]:
    """Layouts that changed alike are listed together."""
    for outcome, heading in _HEADINGS.items():
        alike: dict[tuple[str, str, CaseDifference], list[CaseKey]] = {}
        for key in difference.having(outcome):
            alike.setdefault((key.test, key.target, difference.cases[key]), []).append(key)
        if alike:
            yield heading, [(describe_keys(keys)[0], case) for (*_, case), keys in alike.items()]


def _facts(case: CaseDifference) -> Iterator[tuple[str, str]]:
    statuses = dict.fromkeys(filter(None, (case.status_before, case.status_after)))
    if list(statuses) != [Status.DELEGATED]:
        yield "Status", " -> ".join(statuses)
    if case.reason:
        yield "Why", case.reason
    if case.more_on_cpu:
        yield "More on the CPU", ", ".join(case.more_on_cpu)
    if case.fewer_on_cpu:
        yield "Fewer on the CPU", ", ".join(case.fewer_on_cpu)


def _layers(case: CaseDifference) -> Iterator[tuple[str, str]]:
    for name, growth in groupby(case.grown_layers, lambda change: change.layer):
        op, _, module = name.partition(" in ")
        yield f"{op} in {module_name(module)}" if module else op, layer_growth(growth)


def _marked_changes(case: CaseDifference) -> Iterator[str]:
    marks = dict.fromkeys(case.worse, "  worse") | dict.fromkeys(case.better, "  better")
    for change, line in zip(case.changes, change_lines(case.changes), strict=True):
        yield line + marks.get(change.key, "")


def _table(case: CaseDifference) -> str:
    lines = []
    for change in case.changes:
        *cells, step = change_cells(change)
        has_moved = change.key in case.worse + case.better
        lines.append(table_line([*cells, f"**{step}**" if has_moved else step]))
    return "\n".join([table_head(["Figure"], ["Old", "New", "Change"]), *lines]) if lines else ""
