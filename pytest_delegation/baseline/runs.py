"""Read baselines and JSON reports of any release into one form, so that they can be compared."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from textwrap import shorten
from typing import Any

from ..errors import DelegationSetupError
from ..figures import Figures, Recorded, figures_of
from ..findings import FaultKind, Stage
from ..result import Result, Status
from .diff import StoredRun
from .file import Entries, damaged, parse_baseline, read_document, require_version
from .keys import CaseKey, key_of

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
        lambda kind: kind in (FaultKind, Stage), lambda v, _: str(v)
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
