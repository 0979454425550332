"""What the cases of one run share in a process: the child process and the cache."""

from __future__ import annotations

import os
import tempfile
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.options import Options
from ..core.progress import Listener, ignore
from ..execute.child import Child

if TYPE_CHECKING:
    from .cache.store import Store


class Session:
    def __init__(
        self,
        options: Options,
        root: Path,
        run_id: str,
        cache_folder: Callable[[], Path] | None,
        listener: Listener = ignore,
    ) -> None:
        """Source files are named relative to `root`. Processes of one run have one `run_id`."""
        self.options = options
        self.root = root
        self.run_id = run_id
        self.listener = listener
        self.child = Child(options.timeout)
        # pytest-timeout has stopped a test, which can leave torch broken.
        self.had_timeout = False
        # The fixes and shrunk parts that were found, so that failures that are alike share them.
        self.answers: dict[str, Any] = {}
        # The failures that were told before their search, which other layouts need not repeat.
        self.told: set[str] = set()
        self._cache_folder = cache_folder
        self._cleanup = ExitStack()
        self._cleanup.callback(self.child.close)

    @classmethod
    def standalone(cls, options: Options, listener: Listener) -> Session:
        """For a run without pytest. It keeps a cache only in the folder that the options name."""
        folder = options.cache_dir
        cache_folder = (lambda: folder) if folder else None
        return cls(options, Path.cwd(), uuid.uuid4().hex, cache_folder, listener)

    @cached_property
    def store(self) -> Store | None:
        """The cache's files. They are opened on first use, so a run without checks makes none."""
        from .cache.store import Store

        if self.options.no_cache:
            return None
        store = Store(self._writable_folder(), is_read_only=lambda: self.had_timeout)
        self._cleanup.callback(store.trim)
        return store

    def note_timeout(self) -> None:
        self.had_timeout = True

    def close(self) -> None:
        self._cleanup.close()

    def _writable_folder(self) -> Path:
        with suppress(OSError):
            if self._cache_folder and os.access(folder := self._cache_folder(), os.W_OK):
                return folder
        # With a temporary cache, layouts can still share one lowering within this run.
        return Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="delegation-")))
