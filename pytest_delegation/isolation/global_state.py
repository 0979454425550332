"""Put back the global state that importing and running upstream changes."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import torch

from .random_state import RandomState


@contextmanager
def global_state_restored() -> Iterator[None]:
    root = logging.getLogger()
    with ExitStack() as undo:
        undo.callback(RandomState().restore)
        undo.callback(sys.setrecursionlimit, sys.getrecursionlimit())
        undo.callback(logging.disable, root.manager.disable)
        undo.callback(root.setLevel, root.level)
        undo.enter_context(patch.object(root, "handlers", list(root.handlers)))
        undo.enter_context(patch.dict(os.environ))
        undo.enter_context(warnings.catch_warnings(record=True, action="ignore"))
        # Export alone follows the caller's mode. The rest needs tensors that it can change.
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        # Upstream counts on NumPy's default, that an overflow does not raise.
        undo.enter_context(np.errstate(all="ignore"))
        logging.disable(logging.CRITICAL)
        # torch's trace log is not stopped by that, and pytest 9 would print it under each failure.
        undo.enter_context(patch.object(logging.getLogger("torch.__trace"), "handlers", []))
        yield
