"""A gate for a committed .pte: it fails if the model was retrained and not exported again."""

import pytest
import torch

import pytest_delegation
from shipped import FRAMES, PROGRAM, ModelInputs, ModelUnderTest


@pytest.mark.fully_delegated("ethos-u55-128", layouts=["given"], min_sqnr=20, max_ram=32 * 1024)
def test_the_file_is_this_model(delegation):
    delegation.check(
        ModelUnderTest, ModelInputs, program=PROGRAM, calibration=FRAMES, quantized_io=True
    )


def test_the_file_on_your_own_data():
    program = pytest_delegation.load(PROGRAM)
    (takes,), (returns,) = program.inputs(), program.outputs()

    for frame in FRAMES.split(1):
        integers = (frame / takes.scale + takes.zero_point).round().clamp(-128, 127)
        scores = (program(integers.to(torch.int8)).float() - returns.zero_point) * returns.scale
        torch.testing.assert_close(scores, ModelUnderTest(frame), atol=0.1, rtol=0)
