"""The same work as plain_loop.py, as a user of the plugin would write it."""

import pytest

from workload import LAYOUTS, MODELS, TARGET, build


@pytest.mark.fully_delegated(TARGET, layouts=LAYOUTS)
@pytest.mark.parametrize("make_model", MODELS)
def test_model(delegation, make_model):
    delegation.check(*build(make_model))
