"""The same work as plain_loop.py, as a user of the plugin would write it."""

import os

import pytest

from workload import LAYOUTS, MODELS, TARGET, build


def plain_quantizer(spec):
    from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config

    return EthosUQuantizer(spec).set_global(get_symmetric_quantization_config())


def opaque_quantizer(spec):
    """No key can tell what this does before it has quantized the model."""
    return plain_quantizer(spec) if os.getenv("QUANTIZER") else None


QUANTIZER = {"plain": plain_quantizer, "opaque": opaque_quantizer}.get(os.getenv("QUANTIZER"))


@pytest.mark.fully_delegated(TARGET, layouts=LAYOUTS)
@pytest.mark.parametrize("make_model", MODELS)
def test_model(delegation, make_model):
    delegation.check(*build(make_model), quantizer=QUANTIZER)
