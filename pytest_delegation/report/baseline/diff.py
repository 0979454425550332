"""How two stored runs differ, by the rule that holds a run against its baseline."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations, groupby
from pathlib import Path
from textwrap import shorten
from typing import Any, Literal

from ...core.errors import DelegationSetupError
from ...core.faults import Status
from ...core.figures import FIGURES, Figures, Recorded, figures_of
from ...core.findings import Culprit, FaultKind, Stage
from ...core.result import Change, LayerChange, Result, VersionChange
from ...core.wording import code, counted, indented, module_name, table_head, table_line, tallied
from .compare import (
    change_cells,
    change_lines,
    changed_versions,
    changes_between,
    grown_layers,
    layer_growth,
    uncompared,
    version_changes,
    worse_and_better,
)
from .file import (
    CaseKey,
    Entries,
    damaged,
    describe_keys,
    key_of,
    parse_baseline,
    read_document,
    require_version,
)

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
    # The next two fields are those of the newer run.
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


# Read baselines and JSON reports of any release into one form, so that they can be compared.


_SCHEMA = 1
_REASON_LENGTH = 200


@dataclass(frozen=True, kw_only=True)
class _Case(Result):
    nodeid: str
    index: int
    outcome: str
    # Reports of earlier releases lack it.
    name: str | None = None

    def key(self, root: Path | None) -> CaseKey:
        key = key_of(self.nodeid, str(self.target), self.index, root)
        return key._replace(test=self.name) if self.name else key


@dataclass(frozen=True)
class _Report:
    complete: bool
    versions: dict[str, str]
    cases: list[_Case]
    narrowed_to: tuple[str, ...] = ()


def read_runs(*paths: Path) -> list[StoredRun]:
    documents = [read_document(path) for path in paths]
    has_first_release = any(map(_is_of_first_release, documents))
    files = [_parsed(document, path) for document, path in zip(documents, paths, strict=True)]
    named = {key for file in files for key in _named_keys(file)}
    return [
        _of_report(file, _likely_root(file, named), as_first_release=has_first_release)
        if isinstance(file, _Report)
        else _of_baseline(file, as_first_release=has_first_release)
        for file in files
    ]


def _is_of_first_release(document: Mapping[str, Any]) -> bool:
    return "schema" in document and "unused_baseline" not in document


def _parsed(document: Mapping[str, Any], path: Path) -> Entries | _Report:
    if "format" in document:
        return parse_baseline(document, path)
    if "schema" not in document:
        raise DelegationSetupError(
            f"{path} is neither a baseline nor a JSON report. Write one with "
            "--delegation-update-baseline or --delegation-json."
        )
    require_version(path, document["schema"], _SCHEMA)
    return _structured(document, path)


def _named_keys(file: Entries | _Report) -> Collection[CaseKey]:
    """The keys that the file itself states."""
    if isinstance(file, _Report):
        return [case.key(None) for case in file.cases if case.name]
    return file.keys()


def _likely_root(report: _Report, named: Collection[CaseKey]) -> Path | None:
    """The folder to cut from the ids of a report without names, so that most have a counterpart."""
    unnamed = [case for case in report.cases if not case.name]
    folders = set()
    for parameters in {case.nodeid.partition("[")[2] for case in unnamed}:
        slashes = [position for position, letter in enumerate(parameters) if letter == "/"]
        folders |= {Path(parameters[start:end]) for start, end in combinations(slashes, 2)}

    def counterparts(root: Path | None) -> int:
        return sum(case.key(root) in named for case in unnamed)

    return max([None, *sorted(folders)], key=counterparts) if named else None


def _of_baseline(entries: Entries, *, as_first_release: bool) -> StoredRun:
    if as_first_release:
        # A baseline does not hold these two as that release measured them.
        entries = {
            key: replace(entry, figures=replace(entry.figures, sqnr_db=None, sram_bytes=None))
            for key, entry in entries.items()
        }
    return StoredRun(entries)


def _of_report(report: _Report, root: Path | None, *, as_first_release: bool) -> StoredRun:
    figures = _first_release_figures if as_first_release else figures_of
    cases = {
        case.key(root): case
        for case in report.cases
        # A skipped case says nothing, but one that failed before its check does.
        if case.target and (case.status != Status.NOT_CHECKED or case.outcome == "failed")
    }
    return StoredRun(
        {key: Recorded(figures(case), report.versions) for key, case in cases.items()},
        {key: reason for key, case in cases.items() if (reason := _reason(case))},
        report.complete,
        report.narrowed_to,
    )


def _structured(document: Mapping[str, Any], path: Path) -> _Report:
    from cattrs import BaseValidationError, transform_error
    from cattrs.preconf.json import make_converter

    converter = make_converter()
    # Later releases may add to these.
    converter.register_structure_hook_func(
        lambda kind: kind in (Culprit, FaultKind, Stage), lambda v, _: str(v)
    )
    converter.register_structure_hook(
        Status, lambda v, _: Status(v) if v in list(Status) else str(v)
    )
    try:
        return converter.structure(document, _Report)
    except BaseValidationError as error:
        raise damaged(path, transform_error(error)[0]) from None


def _first_release_figures(result: Result) -> Figures:
    """The first release measured SQNR on two samples, and left out weights that are in SRAM."""
    figures = figures_of(result)
    weights = (result.memory.sram_weight_bytes or 0) if result.memory else 0
    comparisons = result.numerics.comparisons if result.numerics else ()
    return replace(
        figures,
        sqnr_db=result.numerics.sqnr_db if result.numerics else None,
        sqnr_values=min((comparison.elements for comparison in comparisons), default=None),
        sram_bytes=figures.sram_bytes and figures.sram_bytes - weights,
    )


def _reason(result: Result) -> str | None:
    if result.error and not result.lacks_entry:
        return shorten(f"In stage {result.error.stage}: {result.error.message}", _REASON_LENGTH)
    if faults := result.faults_to_mend:
        return shorten(f"{faults[0].title}: {faults[0].problem}", _REASON_LENGTH)
    if layer := result.wrong_layer:
        return f"It first goes wrong at {layer.title}."
    return None
