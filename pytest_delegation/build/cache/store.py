"""Findings and other records on disk, by the digest of what they were made from."""

import hashlib
import json
import os
import re
import uuid
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from cattrs.preconf.json import make_converter
from filelock import FileLock

from ...upstream.opened_files import content_of, note_read, unnoted

SIZE_LIMIT = 64 * 2**20
# Only a compiled partition is larger. Those go first, so that they push out no findings.
_LARGE_ENTRY = 2**20

_DRAFT_NAME = re.compile(r"delegation-draft-[0-9a-f]{32}\.tmp")
_CHECKSUM_LINE = re.compile(rb"[0-9a-f]{64}\n")

# For each node of the exported graph, its source location and the text of that line.
Sites = Sequence[tuple[str | None, str | None]]
# By path, the digest of a file that was read on the way to an entry, which no key could foresee.
Files = Mapping[str, str | None]

T = TypeVar("T")

_CONVERTER = make_converter()
_CONVERTER.register_structure_hook(bytes, lambda text, _: b64decode(text))


class Store:
    """The cache's folder. A file is a checksum line and JSON. A disk error counts as a miss."""

    def __init__(
        self,
        folder: Path,
        size_limit: int = SIZE_LIMIT,
        is_read_only: Callable[[], bool] = lambda: False,
    ) -> None:
        self._folder = folder
        self._size_limit = size_limit
        self._is_read_only = is_read_only

    def get(self, key: str, sites: Sites | None, kind: type[T]) -> T | None:
        """The entry, with its lines moved to `sites`. Without those, the key covers the lines."""
        if (stored := self.read(key)) is None or not _files_hold(stored):
            return None
        # Whoever is noting files depends on these, though nothing has read them this time.
        for path in stored["files"]:
            note_read(path)
        entry = stored["entry"]
        if sites is not None:
            entry = _relocated(entry, stored["sites"], sites)
        return entry and _CONVERTER.structure(entry, kind)

    def put(self, key: str, sites: Sites | None, entry: Any, files: Files | None = None) -> None:
        """`entry` is a dataclass. It holds only while the `files` stay as they are."""
        stored = {"entry": asdict(entry), "sites": sites, "files": files or {}}
        self.write(key, {**stored, "working_folder": str(Path.cwd()) if files else None})

    def files_of(self, key: str) -> Files:
        stored = self.read(key)
        return stored["files"] if stored else {}

    def read(self, key: str) -> Any:
        file = self._folder / f"{key}.json"
        if (body := _verified_body(file)) is None:
            return None
        with suppress(OSError):
            os.utime(file)
        return json.loads(body)

    def write(self, key: str, entry: object) -> None:
        if self._is_read_only():
            return
        body = json.dumps(entry, default=lambda data: b64encode(data).decode())
        draft = self._folder / f"delegation-draft-{uuid.uuid4().hex}.tmp"
        with suppress(OSError):
            try:
                draft.write_bytes(_checksum(key, body.encode()) + b"\n" + body.encode())
                draft.replace(self._folder / f"{key}.json")
            finally:
                draft.unlink(missing_ok=True)

    @contextmanager
    def claim(self, key: str, patience: float) -> Iterator[None]:
        """Wait for another worker that is lowering the same thing."""
        lock = self._folder / f"{key}.lock"
        with ExitStack() as held:
            with suppress(OSError, NotImplementedError):
                held.enter_context(FileLock(lock, timeout=patience))
                held.callback(lock.unlink, missing_ok=True)
            yield

    def trim(self) -> None:
        """Remove the least recently used entries until the rest fit the size limit.

        The folder may be one of the user's, so other files neither count nor go.
        """
        files = []
        for file in self._folder.glob("*"):
            with suppress(OSError):
                if _DRAFT_NAME.fullmatch(file.name) or _begins_like_an_entry(file):
                    files.append((file.stat(), file))
        room = self._size_limit
        for stat, file in sorted(
            files, key=lambda f: (f[0].st_size > _LARGE_ENTRY, -f[0].st_mtime)
        ):
            room -= stat.st_size
            # The checksum covers the name, so it proves that the cache wrote this very file.
            if room < 0 and (_DRAFT_NAME.fullmatch(file.name) or _verified_body(file)):
                with suppress(OSError):
                    file.unlink()


def _files_hold(stored: Mapping[str, Any]) -> bool:
    is_same = (content_of(path) == content for path, content in stored["files"].items())
    # From another folder, a relative path would lead to another file.
    return not stored["files"] or (stored["working_folder"] == str(Path.cwd()) and all(is_same))


def _begins_like_an_entry(file: Path) -> bool:
    if file.suffix != ".json" or not file.is_file():
        return False
    with file.open("rb") as content:
        return bool(_CHECKSUM_LINE.fullmatch(content.readline(100)))


def _verified_body(file: Path) -> bytes | None:
    try:
        # An entry is read in the middle of a `lower` function, and is none of its files.
        with unnoted():
            checksum, _, body = file.read_bytes().partition(b"\n")
    except OSError:
        return None
    return body if checksum == _checksum(file.stem, body) else None


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).hexdigest().encode()


def _relocated(entry: dict[str, Any], then: Sites, now: Sites) -> Any:
    """Move source lines to where they are today, or return None if that is in doubt."""
    moved: dict[str | None, set[tuple[str | None, str | None]]] = {}
    for (source, _), site in zip(then, now, strict=False):
        moved.setdefault(source, set()).add(site)

    def relocate(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(relocate, value))
        if not isinstance(value, dict):
            return value
        record = {key: relocate(part) for key, part in value.items()}
        if record.get("source"):
            ((record["source"], record["source_line"]),) = moved.get(record["source"], set())
        return record

    try:
        return relocate(entry)
    except ValueError:
        return None
