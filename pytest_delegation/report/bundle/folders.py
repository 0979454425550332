"""Name the folders of bundles, write them, and take them away again.

Only a bundle that is unchanged, and lies under the name that it was given here, is ever touched.
"""

import fcntl
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...core.errors import DelegationSetupError
from ...core.result import Result
from ..baseline.file import NO_LAYOUT, CaseKey, key_of

MANIFEST = "manifest.json"
_GENERATOR = "pytest-delegation"
_FORMAT = 1
_OUR_FILES = re.compile(
    r"model\.(pte|bpte|h)|weights_\d+\.ptd|vectors\.h|vector\d+_(input|output)\d+\.bin"
)
_MAX_NAME_BYTES = 180
# A manifest does not say which of its test's checks it is of, so this many are tried.
_MOST_CHECKS = 1000

Manifest = Mapping[str, Any]


@dataclass(frozen=True)
class _Waiting:
    key: CaseKey
    files: Mapping[str, bytes]
    manifest: Manifest


@dataclass
class Bundles:
    """The bundles of one test. They wait here until it is known that the whole test has passed."""

    root: Path
    # The test's whole id, or the command's model without its folders.
    nodeid: str
    # The file of the command's model, which tells two of one name apart.
    source: Path | None = None
    has_run: bool = False
    has_passed: bool = True
    # By the name that the folder gets, unless another test's bundle has it.
    _waiting: dict[str, _Waiting] = field(default_factory=dict)
    # The folders of the files that the test reads.
    _in_use: set[Path] = field(default_factory=set)

    def next_name(self, result: Result) -> str:
        return _folder_name(self._next_key(result))

    def add(self, result: Result, files: Mapping[str, bytes], manifest: Manifest) -> Result:
        name = self.next_name(result)
        self._waiting[name] = _Waiting(self._next_key(result), files, manifest)
        return replace(result, bundle=name)

    def note_read(self, file: object) -> None:
        """A test may check the file in its own bundle, which must then outlive its failure."""
        if isinstance(file, str | os.PathLike):
            self._in_use.add(Path(file).resolve().parent)

    def finish(self, results: Sequence[Result]) -> list[Result]:
        """Write the bundles of a test that passed, and withdraw the others of one that ran."""
        written: dict[str | None, str] = {}
        if self.has_run:
            with self._others_kept_out():
                for name, bundle in self._waiting.items() if self.has_passed else ():
                    written[name] = self._write(bundle)
                for folder in self._earlier(results):
                    if folder.name not in written.values():
                        self._withdraw(folder)
        return [replace(result, bundle=written.get(result.bundle)) for result in results]

    def finish_case(self, result: Result) -> Result:
        """For the command, where each case stands alone."""
        self.has_run, self.has_passed = True, result.passed
        return self.finish([result])[0]

    def _next_key(self, result: Result) -> CaseKey:
        return _key_of(self.nodeid, result.target, result.layout, len(self._waiting))

    def _earlier(self, results: Sequence[Result]) -> Iterator[Path]:
        """The command's id names no case, so there only the cases that ran count."""
        cases = {(result.target, result.layout) for result in results}
        for folder in self.root.glob(f"{_stem(self.nodeid)}*"):
            if (found := _manifest_in(folder)) and self._is_own(found):
                has_run = self.source is None or (found["target"], found["layout"]) in cases
                if has_run and folder.name in _names_given_to(found):
                    yield folder

    def _is_own(self, found: Manifest) -> bool:
        if found["nodeid"] != self.nodeid or not (self.source and found.get("source")):
            return bool(found["nodeid"] == self.nodeid)
        theirs, ours = (self.root / found["source"]).resolve(), self.source.resolve()
        # A checkout that has moved is still the same project.
        return theirs == ours or (not theirs.exists() and theirs.parent.name == ours.parent.name)

    def _folder_for(self, key: CaseKey) -> Path:
        """The plain name, unless another test's bundle has that. Once it had, the other stays."""
        plain = self.root / _folder_name(key)
        for folder in self.root.glob(f"{plain.name}-{'?' * 8}"):
            found = _manifest_in(folder)
            if (
                found
                and self._is_own(found)
                and folder.name == _name_apart(key, found.get("source"))
            ):
                return folder
        if (found := _manifest_in(plain)) is None or self._is_own(found):
            return plain
        return self.root / _name_apart(key, self._source_in_manifest())

    def _source_in_manifest(self) -> str | None:
        return os.path.relpath(self.source.resolve(), self.root.resolve()) if self.source else None

    def _write(self, bundle: _Waiting) -> str:
        folder = self._folder_for(bundle.key)
        found, program = _manifest_in(folder), _sha256(bundle.files["model.pte"])
        if found and (changed := _changed_files(folder, found)):
            raise DelegationSetupError(
                f"The bundle would overwrite {folder / changed[0]}, which has been edited. Move "
                "that folder away, or choose another one for the bundles."
            )
        if found and found["sha256"] == program and folder.resolve() in self._in_use:
            # The test has only checked this bundle's file, and knows less of it than its maker did.
            return folder.name
        # A bundle that keeps its second name keeps the source which that name was made from.
        is_apart = found and folder.name != _folder_name(bundle.key)
        manifest = {
            "generator": _GENERATOR,
            "format": _FORMAT,
            "nodeid": self.nodeid,
            "source": found.get("source") if found and is_apart else self._source_in_manifest(),
            "sha256": program,
            "files": {name: _sha256(content) for name, content in bundle.files.items()},
            **bundle.manifest,
        }
        with _errors_explained(folder):
            _replace(folder, found, {**bundle.files, MANIFEST: _encoded(manifest)})
        return folder.name

    def _withdraw(self, folder: Path) -> None:
        """So that no bundle of an earlier run stands for a case that fails now."""
        found = _manifest_in(folder)
        if found and not _changed_files(folder, found) and folder.resolve() not in self._in_use:
            with _errors_explained(folder):
                _empty(folder, found)
            # The folder stays if the user has put files of their own there.
            with suppress(OSError):
                folder.rmdir()

    @contextmanager
    def _others_kept_out(self) -> Iterator[None]:
        """Two xdist workers may want one name at once."""
        if not (self._waiting or self.root.is_dir()):
            yield
            return
        with _errors_explained(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.root, os.O_RDONLY)
        try:
            # Some network file systems have no locks.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def manifest_beside(file: Path, program: bytes) -> Manifest:
    """The manifest of the bundle in which this very program lies, or an empty one."""
    found = _manifest_in(file.parent)
    return found if found and found["sha256"] == _sha256(program) else {}


# The names.


def _key_of(nodeid: str, target: str | None, layout: str | None, index: int) -> CaseKey:
    key = key_of(nodeid, str(target), index)
    return key._replace(layout=layout or key.layout)


def _names_given_to(found: Manifest) -> Iterator[str]:
    for index in range(_MOST_CHECKS):
        key = _key_of(found["nodeid"], found["target"], found["layout"], index)
        yield from (_folder_name(key), _name_apart(key, found.get("source")))


def _folder_name(key: CaseKey) -> str:
    """`tests.test_models.test_kws-ethos-u55-128-given`, for one."""
    test = re.sub(r" \(check (\d+)\)$", r"-check-\1", _dotted(key.test))
    test = re.sub(r"\[(.*)\]", r"-\1", test)
    parts = [test, key.target, *([key.layout] if key.layout != NO_LAYOUT else [])]
    wanted = "-".join(parts)
    name = _harmless(wanted).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    # The hash keeps apart the ids that now read the same.
    return name if name == wanted else f"{name}-{_sha256(repr(key).encode())[:8]}"


def _name_apart(key: CaseKey, source: str | None) -> str:
    return f"{_folder_name(key)}-{_sha256(repr((key, source)).encode())[:8]}"


def _dotted(test: str) -> str:
    function, bracket, parameters = test.partition("[")
    return re.sub(r"(\.py)?:+|/", ".", function).removesuffix(".py") + bracket + parameters


def _harmless(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text).lstrip(".-")


def _stem(nodeid: str) -> str:
    """How the names of all of a test's folders begin."""
    return _harmless(_dotted(nodeid.partition("[")[0]))[: _MAX_NAME_BYTES // 4]


# The files.


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _checksum(manifest: Manifest) -> str:
    others = {key: value for key, value in manifest.items() if key != "checksum"}
    return _sha256(json.dumps(others, sort_keys=True).encode())


def _encoded(manifest: Manifest) -> bytes:
    signed = {**manifest, "checksum": _checksum(manifest)}
    text = json.dumps(signed, indent=1, ensure_ascii=False, allow_nan=False)
    return f"{text}\n".encode(errors="backslashreplace")


def _manifest_in(folder: Path) -> Manifest | None:
    try:
        found = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    is_ours = isinstance(found, dict) and found.get("generator") == _GENERATOR
    is_whole = is_ours and {"nodeid", "target", "layout", "sha256", "files"} <= found.keys()
    return found if is_whole and isinstance(found["files"], dict) else None


def _changed_files(folder: Path, found: Manifest) -> list[str]:
    """A manifest of the first release has no checksum of its own."""
    changed = [MANIFEST] if found.get("checksum", _checksum(found)) != _checksum(found) else []
    for name in filter(_OUR_FILES.fullmatch, found["files"]):
        with _errors_explained(folder), suppress(FileNotFoundError):
            content = (folder / name).read_bytes()
            # Git may have given a header other line ends.
            content = content.replace(b"\r\n", b"\n") if name.endswith(".h") else content
            changed += [name] if _sha256(content) != found["files"][name] else []
    return changed


def _empty(folder: Path, found: Manifest) -> None:
    """The manifest goes last, since it is what shows that the other files are ours."""
    for name in [*filter(_OUR_FILES.fullmatch, found["files"]), MANIFEST]:
        (folder / name).unlink(missing_ok=True)


def _replace(folder: Path, found: Manifest | None, files: Mapping[str, bytes]) -> None:
    for name in files.keys() - ({*found["files"], MANIFEST} if found else set()):
        if (folder / name).exists() or (folder / name).is_symlink():
            raise DelegationSetupError(
                f"The bundle would overwrite {folder / name}, which pytest-delegation did not "
                "make. Move that file away, or choose another folder."
            )
    # On a full disk, the earlier bundle stays, and no half of a file is taken for the whole.
    with tempfile.TemporaryDirectory(prefix=".bundle-", dir=folder.parent) as draft:
        for name, content in files.items():
            Path(draft, name).write_bytes(content)
        if found:
            _empty(folder, found)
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
