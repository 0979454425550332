"""The baseline file. docs/reference/formats.md describes its format."""

import fcntl
import json
import os
import re
import shutil
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ...core.errors import DelegationSetupError
from ...core.figures import Figures, Recorded
from ...core.options import LAYOUT_NAMES


class CaseKey(NamedTuple):
    # The test's id without target and layout, and with the number of a later check.
    test: str
    target: str
    layout: str

    @property
    def first_check(self) -> "CaseKey":
        return self._replace(test=_LATER_CHECK.sub("", self.test))

    @property
    def order(self) -> tuple[str, str, int]:
        return self.test, self.target, LAYOUT_KEYS.index(self.layout)


# Format 2 has `method_cycles`. A file without them stays format 1, which earlier releases read.
FORMAT = 2
Entries = Mapping[CaseKey, Recorded]
# Above this depth each key has a line of its own. So one layer takes one line.
_INLINE_DEPTH = 6


@dataclass(frozen=True, kw_only=True)
class _Group(Figures):
    """The layouts of one test and target that have equal figures."""

    layouts: list[str]
    # The versions are given only where they differ from the file's.
    versions: dict[str, str] | None = None


@dataclass(frozen=True)
class _File:
    format: int
    versions: dict[str, str]
    tests: dict[str, dict[str, list[_Group]]]


def read_baseline(path: Path) -> Entries:
    return parse_baseline(read_document(path), path)


def parse_baseline(document: Mapping[str, Any], path: Path) -> Entries:
    if "format" not in document:
        what = "a JSON report, not a baseline" if "schema" in document else "no baseline"
        raise DelegationSetupError(
            f"{path} is {what}. Choose another path, and record a baseline there with "
            "--delegation-update-baseline."
        )
    require_version(path, document["format"], FORMAT)
    file = _structured(document, path)
    entries = {}
    for test, targets in file.tests.items():
        for target, groups in targets.items():
            for group in groups:
                values = dict(vars(group))
                layouts, versions = values.pop("layouts"), values.pop("versions")
                for layout in layouts:
                    key = CaseKey(test, target, layout)
                    if key in entries or layout not in LAYOUT_KEYS:
                        problem = "twice" if key in entries else "which is unknown"
                        raise damaged(path, f"{test} on {target} has {layout!r} {problem}")
                    entries[key] = Recorded(Figures(**values), versions or file.versions)
    return entries


def _structured(document: Mapping[str, Any], path: Path) -> _File:
    import cattrs

    # A lax converter would let a misspelt figure, or one that became text, go unchecked.
    converter = cattrs.Converter(forbid_extra_keys=True)
    for kind in (int, float, str):
        converter.register_structure_hook(kind, _as_it_is)
    try:
        return converter.structure(document, _File)
    except cattrs.BaseValidationError as error:
        raise damaged(path, cattrs.transform_error(error)[0]) from None


def _as_it_is(value: Any, kind: type) -> Any:
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise TypeError
    if kind is int and value < 0:
        raise ValueError
    return value


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for other runs that are updating it, and keep them waiting.

    The lock is on the folder. The file itself gets replaced, and a lock file would litter.
    """
    folder = os.open(path.resolve().parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def require_not_read_only(path: Path) -> None:
    """Replacing a file takes no permission on it, so nothing else would refuse."""
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise DelegationSetupError(
            f"The baseline {path} is read-only, so it is not updated. Make it writable, "
            "or drop --delegation-update-baseline."
        )


def write_baseline(path: Path, entries: Entries) -> None:
    """A reader finds the old file or the new one, and never a part of either."""
    require_not_read_only(path)
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            file.write(f"{_text(_document(entries))}\n".encode(errors="backslashreplace"))
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _document(entries: Entries) -> dict[str, Any]:
    keys = sorted(entries, key=lambda key: key.order)
    in_use = Counter(tuple(entries[key].versions.items()) for key in keys)
    commonest = dict(max(in_use, key=in_use.__getitem__, default=()))
    tests: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for (test, target), cases in groupby(keys, lambda key: (key.test, key.target)):
        by_layout = {key.layout: entries[key] for key in cases}
        tests.setdefault(test, {})[target] = list(_groups(by_layout, commonest))
    has_methods = any(entry.figures.method_cycles for entry in entries.values())
    return {"format": FORMAT if has_methods else 1, "versions": commonest, "tests": tests}


def _groups(
    by_layout: Mapping[str, Recorded], commonest: Mapping[str, str]
) -> Iterator[dict[str, Any]]:
    for layout, entry in by_layout.items():
        alike = [name for name, other in by_layout.items() if other == entry]
        if layout == alike[0]:
            versions = None if entry.versions == commonest else entry.versions
            values = {"layouts": alike, "versions": versions, **asdict(entry.figures)}
            yield {name: value for name, value in values.items() if value is not None}


def _text(value: Any, depth: int = 0) -> str:
    is_names = isinstance(value, list) and all(isinstance(each, str) for each in value)
    if not value or not isinstance(value, dict | list) or is_names or depth == _INLINE_DEPTH:
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        ends, parts = "{}", [f"{_text(key)}: {_text(v, depth + 1)}" for key, v in value.items()]
    else:
        ends, parts = "[]", [_text(each, depth + 1) for each in value]
    body = ",\n".join(f"{'  ' * (depth + 1)}{part}" for part in parts)
    return f"{ends[0]}\n{body}\n{'  ' * depth}{ends[1]}"


# Read a JSON file that people and merges may have edited, and say what is wrong with it.

_CONFLICT = re.compile(rb"^(<{7}|={7}|>{7})", re.MULTILINE)
_MEND = "Mend it, or restore it from version control."


def read_document(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DelegationSetupError(f"Cannot read {path}: {error.strerror}.") from None
    if conflict := _CONFLICT.search(content):
        line = content.count(b"\n", 0, conflict.start()) + 1
        raise DelegationSetupError(
            f"{path} has a merge conflict at line {line}. Take either side, as with "
            "`git checkout --ours`, and then run pytest with --delegation-update-baseline."
        )
    if not content.strip():
        raise DelegationSetupError(f"{path} is empty. Restore it, or delete it and write it anew.")
    try:
        document = json.loads(content, object_pairs_hook=_unique, parse_constant=_no_number)
    except ValueError as error:
        raise damaged(path, str(error)) from None
    if not isinstance(document, dict):
        raise damaged(path, "it is no JSON object")
    return document


def require_version(path: Path, found: object, known: int) -> None:
    if type(found) is int and found > known:
        raise DelegationSetupError(
            f"{path} has format {found}, and this release reads only up to {known}. "
            "Upgrade pytest-delegation."
        )
    if found not in range(1, known + 1):
        raise damaged(path, f"there is no format {found!r}")


def damaged(path: Path, problem: str) -> DelegationSetupError:
    return DelegationSetupError(f"{path} is damaged: {problem}. {_MEND}")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A merge can leave a key twice, and JSON readers quietly take the last."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has the key {key!r} twice")
    return dict(pairs)


def _no_number(text: str) -> NoReturn:
    raise ValueError(f"{text} is no figure")


# The name under which a check is found again, in a baseline or in another run's report.


# In place of a layout, for a finished program outside a marked test.
NO_LAYOUT = "none"
LAYOUT_KEYS = (*LAYOUT_NAMES, NO_LAYOUT)
# What pytest-xdist adds to an id under `--dist loadgroup`.
_XDIST_GROUP = re.compile(r"(::.*)@[^\]]*$")
_LATER_CHECK = re.compile(r" \(check \d+\)$")


def key_of(nodeid: str, target: str, index: int = 0, root: Path | None = None) -> CaseKey:
    """`root` is pytest's root folder. It is cut from the paths that a test has as parameters."""
    test, layout = _XDIST_GROUP.sub(r"\1", nodeid), NO_LAYOUT
    if root:
        test = test.replace(f"{root}/", "")
    if case := re.search(rf"([\[-]){re.escape(target)}(?:-({'|'.join(LAYOUT_NAMES)}))?\]$", test):
        # The test may have parameters of its own before the case.
        test = test[: case.start()] + ("]" if case[1] == "-" else "")
        layout = case[2] or NO_LAYOUT
    return CaseKey(f"{test} (check {index + 1})" if index else test, target, layout)


def describe_keys(keys: Iterable[CaseKey]) -> list[str]:
    """One line per test and target, with the layouts."""
    layouts: dict[str, list[str]] = {}
    for key in keys:
        name = f"{key.test} on {key.target}" if key.target else key.test
        layouts.setdefault(name, []).extend([key.layout] if key.layout != NO_LAYOUT else [])
    return [f"{name}: {_listed(names)}" if names else name for name, names in layouts.items()]


def _listed(layouts: list[str]) -> str:
    return "all nine layouts" if {*layouts} == {*LAYOUT_NAMES} else ", ".join(layouts)
