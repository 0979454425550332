"""Layers as libraries write them: with a config, lookups by text, and a branch for export."""

import os
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

GAINS = {"export": 1.0}


class Config:
    def __init__(self, **settings):
        self.settings = settings

    def __getattribute__(self, name):
        settings = object.__getattribute__(self, "__dict__").get("settings", {})
        return settings[name] if name in settings else object.__getattribute__(self, name)


def is_exporting():
    try:
        return torch.compiler.is_exporting()
    except AttributeError:
        return False


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3)
        self.config = Config(activation="relu", limit=6.0)

    def forward(self, x):
        x = getattr(F, self.config.activation)(self.conv(x))
        x = x + torch.from_numpy(np.fromfile("offset.bin", np.float32))
        return getattr(self, "for_export")(x) if is_exporting() else x  # noqa: B009

    def for_export(self, x):
        gain = GAINS["export"] * float(os.getenv("GAIN", "1")) * float(Path("gain.txt").read_text())
        return (x * gain).clamp(max=self.config.limit) + 0.0
