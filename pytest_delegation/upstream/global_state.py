"""Put back the global state that importing and running upstream changes."""

import gc
import logging
import os
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from .patch import attribute_replaced

# A thread that took its snapshot during another's work would put that one's changes back for good.
_one_thread_at_a_time = threading.RLock()


@contextmanager
def global_state_restored() -> Iterator[None]:
    """All work that mutes output or patches upstream runs inside this, so threads take turns."""
    root = logging.getLogger()
    with _one_thread_at_a_time, ExitStack() as undo:
        undo.callback(RandomState().restore)
        undo.callback(sys.setrecursionlimit, sys.getrecursionlimit())
        undo.callback(logging.disable, root.manager.disable)
        undo.callback(root.setLevel, root.level)
        undo.enter_context(attribute_replaced(root, "handlers", list(root.handlers)))
        undo.enter_context(environment_restored())
        undo.enter_context(warnings.catch_warnings(record=True, action="ignore"))
        # Export alone follows the caller's mode. The rest needs tensors that it can change.
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        # Upstream counts on NumPy's default, that an overflow does not raise.
        undo.enter_context(np.errstate(all="ignore"))
        logging.disable(logging.CRITICAL)
        # torch's trace log is not stopped by that, and pytest 9 would print it under each failure.
        undo.enter_context(attribute_replaced(logging.getLogger("torch.__trace"), "handlers", []))
        yield


@contextmanager
def environment_restored() -> Iterator[None]:
    """`patch.dict` would empty it for a moment, in which another thread may start a process."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())


# The global random generators of torch, NumPy and Python.

_SEED = 0


def seed_all() -> None:
    random.seed(_SEED)
    np.random.seed(_SEED)
    torch.default_generator.manual_seed(_SEED)


class RandomState:
    """A snapshot, taken on construction."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._torch = torch.get_rng_state()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)


@contextmanager
def collecting_after(allocations: int) -> Iterator[None]:
    """For a while, look for garbage only after this many allocations. With 0, never."""
    before = gc.get_threshold()
    gc.set_threshold(allocations)
    try:
        yield
    finally:
        gc.set_threshold(*before)
