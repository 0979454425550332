"""What `pytest-delegation diff` prints, as text and as Markdown."""

from collections.abc import Iterator
from itertools import groupby

from ..records.case_key import CaseKey, describe_keys
from ..records.difference import CaseDifference, Difference, Outcome
from .figures import LABELS, change_cells, change_lines, layer_growth, version_changes
from .markup import code, table_head, table_line
from .wording import counted, indented, tallied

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
        labels = ", ".join(LABELS[name] for name in difference.uncompared)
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
    if list(statuses) != ["delegated"]:
        yield "Status", " -> ".join(statuses)
    if case.reason:
        yield "Why", case.reason
    if case.more_on_cpu:
        yield "More on the CPU", ", ".join(case.more_on_cpu)
    if case.fewer_on_cpu:
        yield "Fewer on the CPU", ", ".join(case.fewer_on_cpu)


def _layers(case: CaseDifference) -> Iterator[tuple[str, str]]:
    for name, growth in groupby(case.grown_layers, lambda change: change.layer):
        yield name, layer_growth(growth)


def _marked_changes(case: CaseDifference) -> Iterator[str]:
    marks = dict.fromkeys(case.worse, "  worse") | dict.fromkeys(case.better, "  better")
    for change, line in zip(case.changes, change_lines(case.changes), strict=True):
        yield line + marks.get(change.figure, "")


def _table(case: CaseDifference) -> str:
    lines = []
    for change in case.changes:
        *cells, step = change_cells(change)
        has_moved = change.figure in case.worse + case.better
        lines.append(table_line([*cells, f"**{step}**" if has_moved else step]))
    return "\n".join([table_head(["Figure"], ["Old", "New", "Change"]), *lines]) if lines else ""
