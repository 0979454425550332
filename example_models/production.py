"""What a team's export script and its test share: the model, the data and the board."""

from pathlib import Path

import numpy as np
import torch

from mlperf_tiny import ResNet8, initialised

TARGET = "ethos-u55-128"
BOARD = {
    "system_config": "Ethos_U55_Doorbell",
    "memory_mode": "Shared_Sram",
    "config_ini": str(Path(__file__).with_name("doorbell.ini")),
}


def load_model():
    torch.manual_seed(0)
    return initialised(ResNet8(), ResNet8.input_shape)


def load_frames():
    """Stands in for `np.load("frames.npy")`: camera frames in NHWC."""
    return np.random.default_rng(0).standard_normal((16, 32, 32, 3), dtype=np.float32)
