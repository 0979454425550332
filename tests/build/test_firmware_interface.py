"""The scale and zero point with which firmware converts a program's inputs and outputs."""

import pytest
import torch
from executorch.extension.pybindings import portable_lib

from pytest_delegation import assert_fully_delegated
from tiny_models import Conv, TwoInTwoOut, image

U55 = "ethos-u55-128"


def test_firmware_that_uses_them_gets_the_models_values(check, tmp_path):
    model, x = Conv(), image()
    result = check(model, x, target="xnnpack", quantized_io=True, artifacts=tmp_path)
    ((taken,), (returned,)) = result.program_inputs, result.program_outputs
    integers = (x / taken.scale + taken.zero_point).round().clamp(-128, 127).to(torch.int8)
    program = portable_lib._load_for_executorch(str(tmp_path / "model.pte"))
    (output,) = program.forward([integers])
    values = (output.float() - returned.zero_point) * returned.scale
    assert torch.allclose(values, model(x), atol=4 * returned.scale)


def test_each_tensor_has_its_own_and_the_file_states_them(check, tmp_path):
    x, y = image().abs(), -40 * image(channels=4).abs()
    result = check(TwoInTwoOut(), (x, y), quantized_io=True, numerics="off", artifacts=tmp_path)
    assert [tensor.zero_point for tensor in result.program_inputs] == [-128, 127]
    scales = [tensor.scale for tensor in result.program_inputs]
    assert scales == pytest.approx([x.max().item() / 255, -y.min().item() / 255], rel=0.2)
    summed, rectified = result.program_outputs
    assert summed.scale > 10 * rectified.scale

    file = assert_fully_delegated(tmp_path / "model.pte", target=U55)
    stated = [(t.scale, t.zero_point) for t in (*file.program_inputs, *file.program_outputs)]
    # ExecuTorch 1.1 reads a file's numbers to 12 decimals.
    assert stated == [
        (pytest.approx(tensor.scale, abs=1e-12), tensor.zero_point)
        for tensor in (*result.program_inputs, *result.program_outputs)
    ]


def test_floats_have_none(check):
    (tensor,) = check(Conv(), image()).program_inputs
    assert (tensor.dtype, tensor.scale, tensor.zero_point) == ("float32", None, None)
