"""One model of real_models.py, through the plain recipe or the plugin. Each test times itself."""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from public_models import UNTRAINED, build
from pytest_delegation import DelegationError

MODEL, TARGET = os.environ["MODEL"], os.environ["TARGET"]


@pytest.fixture
def built():
    """The clock leaves out the model's own library, which both ways have to load."""
    model, example, samples = build(MODEL)
    notes = Path(os.environ["NOTES"])
    with patch.object(torch.export, "export", wraps=torch.export.export) as export:
        began = time.time()
        notes.write_text(json.dumps({"began": began}))
        yield model, example, samples
    worked = export.called or "executorch.exir" in sys.modules
    noted = {"began": began, "seconds": time.time() - began, "exported_or_lowered": worked}
    notes.write_text(json.dumps(noted))


def test_plain(built):
    from plain_recipe import lower

    model, example, samples = built
    # The time until the recipe fails counts, as it does for the plugin.
    with suppress(Exception):
        lower(model, example, TARGET, calibration=samples).to_executorch()


@pytest.mark.fully_delegated(
    TARGET, layouts="given", min_sqnr="off" if MODEL in UNTRAINED else None
)
def test_plugin(delegation, built):
    model, example, samples = built
    with suppress(DelegationError):
        delegation.check(model, example, calibration=samples)
