"""What the cases of one run share in a process: settings, the child process and the cache."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..isolation.child import Child
from ..records.settings import Settings

if TYPE_CHECKING:
    from .cache.store import Cache
    from .shortcuts import KnownRanges


class Resources:
    def __init__(
        self, settings: Settings, root: Path, run_id: str, cache_folder: Callable[[], Path] | None
    ) -> None:
        """Source files are named relative to `root`. Processes of one run have one `run_id`."""
        self.settings = settings
        self.root = root
        self.run_id = run_id
        self.child = Child(settings.timeout)
        self.known_ranges: KnownRanges | None = {} if settings.use_cache else None
        self.had_timeout = False
        # What was found out about failures, so that those that are alike share it.
        self.answers: dict[str, Any] = {}
        self._cache_folder = cache_folder
        self._cache: Cache | None = None
        self._cleanup = ExitStack()
        self._cleanup.callback(self.child.close)

    def cache(self) -> Cache | None:
        """Opened on first use, so that a run without checks creates nothing."""
        from .cache.store import Cache

        if self._cache is None and self.settings.use_cache:
            self._cache = Cache(self._writable_folder())
            self._cleanup.callback(self._cache.trim)
        return self._cache

    def note_timeout(self) -> None:
        """pytest-timeout stopped a test, which can leave torch broken. Cache nothing more."""
        self.had_timeout = True

    def close(self) -> None:
        self._cleanup.close()

    def _writable_folder(self) -> Path:
        with suppress(OSError):
            if self._cache_folder and os.access(folder := self._cache_folder(), os.W_OK):
                return folder
        # With a temporary cache, layouts can still share one lowering within this run.
        return Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="delegation-")))
