"""A gate with the production recipe: real data, the board, int8 at both ends, and a budget."""

import numpy as np
import pytest
import torch

from production import BOARD, TARGET, load_frames, load_model
from pytest_delegation import EthosU


@pytest.mark.fully_delegated(EthosU(TARGET, **BOARD), layouts=["contiguous"], max_ram=64 * 1024)
def test_doorbell_classifier(delegation):
    frames = load_frames().transpose(0, 3, 1, 2)
    example = torch.from_numpy(frames[:1])

    result = delegation.check(load_model(), example, calibration=frames, quantized_io=True)

    # What the firmware relies on: int8 planes in NCHW order, their scale, and no CPU kernel.
    assert result.program_inputs[0].dtype == "int8"
    assert result.program_inputs[0].dim_order == (0, 1, 2, 3)
    assert result.program_inputs[0].scale == pytest.approx(np.ptp(frames) / 255, rel=0.2)
    assert result.kernels == ()
