"""For the command: pytest-delegation check example_models/try_it.py:upsampler --target ..."""

import torch
from torch import Tensor, nn

from small_models import DenseBlock, Detector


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


def detector():
    return Detector().eval(), torch.randn(1, 3, 8, 8)


class SlicedSoftmax(nn.Linear):
    """Vela forgets the slice, and takes the softmax of other values."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[:, 4:].softmax(-1)


def sliced_softmax():
    return SlicedSoftmax(8, 10).eval(), 4 * torch.randn(1, 8)


def loud_channels():
    """One channel is 100 times as large as the others, and the next layer undoes that."""
    first, second = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 4, 1)
    with torch.no_grad():
        first.weight[0] *= 100
        first.bias[0] *= 100
        second.weight[:, 0] /= 100
    return nn.Sequential(first, nn.ReLU(), second).eval(), torch.randn(1, 3, 16, 16)
