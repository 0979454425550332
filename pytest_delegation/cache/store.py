"""Findings on disk, by the digest of what they were made from."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import cattrs
from filelock import FileLock

from ..findings import Findings
from ..isolation.opened_files import content_of, unnoted

SIZE_LIMIT = 64 * 2**20

_DRAFT_NAME = re.compile(r"delegation-draft-[0-9a-f]{32}\.tmp")
_CHECKSUM_LINE = re.compile(rb"[0-9a-f]{64}\n")

# For each node of the exported graph, its source location and the text of that line.
Sites = Sequence[tuple[str | None, str | None]]
# By path, the digest of a file that was read on the way to an entry, which no key could foresee.
Files = Mapping[str, str | None]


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

    def get(self, key: str, sites: Sites | None) -> Findings | None:
        """The findings, with their lines moved to `sites`. Without those, the key covers lines."""
        if (stored := self.read_if_files_hold(key)) is None:
            return None
        if sites is not None:
            return _relocated(stored["entry"], stored["sites"], sites)
        return cattrs.structure(stored["entry"], Findings)

    def put(
        self, key: str, sites: Sites | None, entry: Findings, files: Files | None = None
    ) -> None:
        self.write_with_files(key, {"entry": asdict(entry), "sites": sites}, files or {})

    def read_if_files_hold(self, key: str) -> Any:
        """The entry, unless one of the `files` that it was made from has changed."""
        stored = self.read(key)
        if stored is None or not stored["files"]:
            return stored
        is_same = (content_of(path) == content for path, content in stored["files"].items())
        # From another folder, a relative path would lead to another file.
        return stored if stored["working_folder"] == str(Path.cwd()) and all(is_same) else None

    def write_with_files(self, key: str, entry: dict[str, object], files: Files) -> None:
        working_folder = str(Path.cwd()) if files else None
        self.write(key, {**entry, "files": files, "working_folder": working_folder})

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
        body = json.dumps(entry)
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
        for stat, file in sorted(files, key=lambda pair: -pair[0].st_mtime):
            room -= stat.st_size
            # The checksum covers the name, so it proves that the cache wrote this very file.
            if room < 0 and (_DRAFT_NAME.fullmatch(file.name) or _verified_body(file)):
                with suppress(OSError):
                    file.unlink()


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


def _relocated(entry: dict[str, Any], then: Sites, now: Sites) -> Findings | None:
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
        return cattrs.structure(relocate(entry), Findings)
    except ValueError:
        return None
