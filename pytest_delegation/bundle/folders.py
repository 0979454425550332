"""Name the folders of bundles, write them, and take them away again. Only ours are touched."""

import hashlib
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..baseline.keys import NO_LAYOUT, CaseKey, key_of
from ..errors import DelegationSetupError
from ..result import Result

MANIFEST = "manifest.json"
GENERATOR = "pytest-delegation"
_OUR_FILES = re.compile(r"model\.(pte|bpte|h)|weights_\d+\.ptd")
_MAX_NAME_BYTES = 180

Manifest = Mapping[str, Any]


@dataclass(frozen=True)
class Label:
    """Whose bundle it is."""

    # The test's whole id, or the command's model.
    nodeid: str
    folder: str


@dataclass
class Bundles:
    """The bundles of one test. They wait here until it is known that the whole test has passed."""

    root: Path
    nodeid: str
    # By a folder's name, its files.
    _waiting: dict[str, Mapping[str, bytes]] = field(default_factory=dict)
    _has_failed: bool = False

    def next_label(self, result: Result) -> Label:
        key = key_of(self.nodeid, str(result.target), len(self._waiting))
        key = key._replace(layout=result.layout or key.layout)
        return Label(self.nodeid, _folder_name(key))

    def add(self, label: Label, files: Mapping[str, bytes]) -> None:
        self._waiting[label.folder] = files

    def note_failure(self) -> None:
        self._has_failed = True

    def write(self, result: Result) -> Result:
        """Write this result's bundle. If the test has failed, the result loses it instead."""
        if self._has_failed or result.bundle is None:
            return replace(result, bundle=None)
        with _errors_explained(self.root / result.bundle):
            _write(self.root / result.bundle, self._waiting[result.bundle])
        return result

    def withdraw(self) -> None:
        withdraw(self.root, lambda found: found["nodeid"] == self.nodeid, _stem(self.nodeid))


def _folder_name(key: CaseKey) -> str:
    """`tests.test_models.test_kws-ethos-u55-128-given`, for one."""
    test = re.sub(r" \(check (\d+)\)$", r"-check-\1", _dotted(key.test))
    test = re.sub(r"\[(.*)\]", r"-\1", test)
    parts = [test, key.target, *([key.layout] if key.layout != NO_LAYOUT else [])]
    wanted = "-".join(parts)
    name = _harmless(wanted).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    if name == wanted:
        return name
    # The hash keeps apart the ids that now read the same.
    return f"{name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:8]}"


def _dotted(test: str) -> str:
    function, bracket, parameters = test.partition("[")
    return re.sub(r"(\.py)?:+|/", ".", function).removesuffix(".py") + bracket + parameters


def _harmless(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text).lstrip(".-")


def _stem(nodeid: str) -> str:
    """How the names of all of a test's folders begin."""
    return _harmless(_dotted(nodeid.partition("[")[0]))[: _MAX_NAME_BYTES // 4]


def earlier_bundles(
    root: Path, are_meant: Callable[[Manifest], bool], stem: str = ""
) -> list[Path]:
    folders = root.glob(f"{stem}*")
    return [each for each in folders if (found := _manifest_in(each)) and are_meant(found)]


def withdraw(root: Path, are_meant: Callable[[Manifest], bool], stem: str = "") -> None:
    """Delete the bundles of an earlier run, so that none stands for a case that fails now."""
    for folder in earlier_bundles(root, are_meant, stem):
        with _errors_explained(folder):
            _empty(folder)
        # It stays if the user has put files of their own there.
        with suppress(OSError):
            folder.rmdir()


def _manifest_in(folder: Path) -> Manifest | None:
    try:
        found = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    is_ours = isinstance(found, dict) and found.get("generator") == GENERATOR
    return found if is_ours and {"nodeid", "target", "files"} <= found.keys() else None


def _empty(folder: Path) -> None:
    """The manifest goes last, since it is what shows that the other files are ours."""
    if found := _manifest_in(folder):
        for name in [*filter(_OUR_FILES.fullmatch, found["files"]), MANIFEST]:
            (folder / name).unlink(missing_ok=True)


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    _empty(folder)
    for name in files:
        if (folder / name).exists() or (folder / name).is_symlink():
            raise DelegationSetupError(
                f"The bundle would overwrite {folder / name}, which pytest-delegation did not "
                "make. Move that file away, or choose another folder."
            )
    folder.parent.mkdir(parents=True, exist_ok=True)
    # On a full disk, no half of a file is left to be taken for the whole.
    with tempfile.TemporaryDirectory(prefix=".bundle-", dir=folder.parent) as draft:
        for name, content in files.items():
            Path(draft, name).write_bytes(content)
        folder.mkdir(exist_ok=True)
        for name in sorted(files, key=lambda name: name != MANIFEST):
            Path(draft, name).replace(folder / name)


@contextmanager
def _errors_explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DelegationSetupError(
            f"The bundle in {folder} could not be replaced: {error.strerror}."
        ) from None
