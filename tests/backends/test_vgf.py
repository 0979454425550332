"""The real `.pte` on Arm's Vulkan emulation layer."""

import os
import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn

import injected_fault
from mlperf_tiny import DSCNN, initialised
from pytest_delegation import DelegationSetupError
from pytest_delegation.backends.vgf import emulation_variables
from support import describe_failure, ops, replay
from tiny_models import Conv, Miscompiled, Sorts, image

pytestmark = [pytest.mark.system, pytest.mark.vgf]


def test_an_mlperf_tiny_model_passes_and_a_fault_in_it_is_caught(check):
    model, x = initialised(DSCNN(), DSCNN.input_shape), torch.randn(DSCNN.input_shape)
    before = dict(os.environ)
    result = check(model, x, target="vgf")
    assert (result.status, result.numerics.runner) == ("delegated", "vulkan")
    assert (result.numerics.matches, result.warnings) == (True, ())
    assert result.accuracy.sqnr_db > 20
    assert dict(os.environ) == before

    injected_fault.inject_into_vgf()
    renamed = nn.Sequential(OrderedDict(miscompiled=model))
    assert check(renamed.eval(), x, target="vgf").status == "mismatch"


@pytest.mark.parametrize(
    ("options", "dtype"), [({"quantize": False}, "float32"), ({"quantized_io": True}, "int8")]
)
def test_float_and_integer_programs(check, options, dtype):
    result = check(Conv(), image(), target="vgf", layout="channels_last", **options)
    assert (result.status, result.numerics.matches) == ("delegated", True)
    assert result.program_inputs[0].dtype == dtype


def test_a_float_fallback_is_not_blamed_on_floats(check):
    result = check(Sorts(), image(), target="vgf", quantize=False, numerics="off")
    assert ops(result) == ["aten.sort.default"]
    assert "GPU -> CPU (1 op)" in describe_failure(result)
    assert "quantized" not in describe_failure(result)


def test_the_repro_sets_up_the_emulation_itself(check, tmp_path):
    injected_fault.inject_into_vgf()
    assert (
        check(Miscompiled().eval(), image(), target="vgf", artifacts=tmp_path).status == "mismatch"
    )
    assert "mismatch: output 0 is off by" in replay(tmp_path, "inject_into_vgf").stderr


def test_a_failure_of_the_converter_quotes_it(check):
    def with_a_bad_flag(spec):
        from executorch.backends.arm import quantizer as arm

        spec.compiler_flags.append("--no-such-flag")
        return arm.VgfQuantizer(spec).set_global(arm.get_symmetric_quantization_config())

    message = check(Conv(), image(), target="vgf", quantizer=with_a_bad_flag).error.message
    assert message.startswith("Arm's model converter exited with status")


@pytest.mark.parametrize("module", ["model_converter", "emulation_layer"])
def test_a_missing_package_is_a_setup_error(check, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DelegationSetupError, match=r'missing.*pip install "executorch\[vgf\]=='):
        check(Conv(), image(), target="vgf")


def test_a_missing_driver_is_a_setup_error_unless_nothing_is_run(check, monkeypatch, tmp_path):
    variables = {**emulation_variables(), "VK_DRIVER_FILES": str(tmp_path / "none.json")}
    monkeypatch.setattr("pytest_delegation.backends.vgf.emulation_variables", lambda: variables)
    with pytest.raises(DelegationSetupError, match=r"Vulkan driver.*\n.*micromamba create -y -p "):
        check(Conv(), image(), target="vgf")
    assert check(Conv(), image(), target="vgf", numerics="off").status == "delegated"
