"""The same work as plain_loop.py, as a user of the plugin would write it."""

import os

import pytest

from workload import LAYOUTS, MODELS, TARGET, build, file_of

WAY = os.getenv("WAY", "recipe")


def plain_quantizer(spec):
    from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config

    return EthosUQuantizer(spec).set_global(get_symmetric_quantization_config())


def opaque_quantizer(spec):
    """No key can tell what this does before it has quantized the model."""
    return plain_quantizer(spec) if os.getenv("WAY") else None


# Only a test file with an export script imports ExecuTorch as it is collected.
if WAY.endswith("lower"):
    from plain_recipe import lower


def plain_lower(model, example):
    return lower(model, example, TARGET).to_executorch()


def opaque_lower(model, example):
    """No key can follow this, so it is called each time."""
    return plain_lower(model, example) if os.getenv("WAY") else None


ARGUMENTS = {
    "recipe": {},
    "quantizer": {"quantizer": plain_quantizer},
    "opaque quantizer": {"quantizer": opaque_quantizer},
    "lower": {"lower": plain_lower},
    "opaque lower": {"lower": opaque_lower},
}


@pytest.mark.fully_delegated(TARGET, layouts=LAYOUTS)
@pytest.mark.parametrize("make_model", MODELS)
def test_model(delegation, make_model):
    arguments = {"program": file_of(make_model)} if WAY == "program" else ARGUMENTS[WAY]
    delegation.check(*build(make_model), **arguments)
