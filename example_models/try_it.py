"""For the command: pytest-delegation check example_models/try_it.py:upsampler --target ..."""

import torch
from torch import Tensor, nn

from small_models import DenseBlock


class Upsampler(nn.Module):
    """An Ethos-U85 can upsample by 3, and a U55 cannot."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1)
        self.up = nn.Upsample(scale_factor=3)
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.relu(self.conv(x))
        x = self.up(x)
        return self.head(x)


def upsampler():
    return Upsampler().eval(), torch.randn(1, 3, 8, 8)


def dense_block():
    return DenseBlock().eval(), torch.randn(1, 3, 8, 8)
