"""Put back the global state that importing and running upstream changes."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from unittest.mock import patch

import torch

from .random_state import RandomState


@contextmanager
def shielded() -> Iterator[None]:
    root = logging.getLogger()
    with ExitStack() as undo:
        undo.callback(RandomState().restore)
        undo.callback(sys.setrecursionlimit, sys.getrecursionlimit())
        undo.callback(logging.disable, root.manager.disable)
        undo.callback(root.setLevel, root.level)
        undo.enter_context(patch.object(root, "handlers", list(root.handlers)))
        undo.enter_context(patch.dict(os.environ))
        undo.enter_context(warnings.catch_warnings(record=True, action="ignore"))
        # An export script runs with gradients on, whatever mode the calling test is in.
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        logging.disable(logging.CRITICAL)
        yield


@contextmanager
def muted() -> Iterator[None]:
    """Discard what Python code, native code and subprocesses print."""
    with ExitStack() as undo:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        nowhere = os.open(os.devnull, os.O_WRONLY)
        undo.callback(os.close, nowhere)
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, descriptor)
            os.dup2(nowhere, descriptor)
        undo.enter_context(redirect_stdout(io.StringIO()))
        undo.enter_context(redirect_stderr(io.StringIO()))
        yield
