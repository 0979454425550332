"""Kernels that read memory which is not theirs, in older releases of ExecuTorch."""

import pytest
from torch import nn

from installed import EXECUTORCH
from pytest_delegation.execute import pte
from pytest_delegation.execute.old_kernels import fault_in_release
from tiny_models import image


def after_a_convolution(layer):
    return nn.Sequential(nn.Conv2d(3, 4, 1), layer).eval()


@pytest.mark.parametrize(
    ("layer", "op", "mended_in"),
    [
        (nn.InstanceNorm2d(4), "aten._native_batch_norm_legit", (1, 2)),
        (nn.ConvTranspose2d(4, 4, 3, 3), "quantized_decomposed.dequantize_per_channel", (1, 5)),
    ],
)
def test_only_the_releases_that_have_the_fault_fail_for_it(check, tmp_path, layer, op, mended_in):
    result = check(after_a_convolution(layer), image(), artifacts=tmp_path)
    program = pte.open_file((tmp_path / "model.pte").read_bytes()).program
    (plan,) = program.execution_plan
    calls = [call for call in pte.kernel_calls(plan) if pte.op_of(plan, call).startswith(op)]
    if not calls:
        pytest.skip("this release lowers the layer to other kernels")
    assert any(fault_in_release((1, 1), program, plan, call) for call in calls)
    assert not any(fault_in_release(mended_in, program, plan, call) for call in calls)
    found = any(fault.op.startswith(op) for fault in result.device_faults)
    assert found == (mended_in > EXECUTORCH)
