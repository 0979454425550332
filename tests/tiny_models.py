"""The smallest models that show each behaviour, since every lowering takes a second or more."""

import torch
from torch import nn

import injected_fault


def image(batch=1, channels=3, size=6):
    return torch.randn(batch, channels, size, size + 2)


class Conv(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1)
        self.eval()

    def forward(self, x):
        return self.conv(x)


class Sorts(Conv):
    def forward(self, x):
        return torch.sort(self.conv(x)).values


class Classifies(Conv):
    def forward(self, x):
        return self.conv(x).argmax(1)


class Split(Conv):
    """Two delegates, with a CPU op between them."""

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(4, 8, 3)

    def forward(self, x):
        return self.head(torch.cumprod(self.conv(x).clamp(-1, 1), 3))


class TwoInTwoOut(Conv):
    def forward(self, x, y):
        features = self.conv(x)
        return features + y, features.relu()


class Branches(Conv):
    def forward(self, x):
        y = self.conv(x)
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (y,))


class Accumulates(Conv):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 4, 6, 8))

    def forward(self, x):
        self.total.add_(self.conv(x))
        return self.total + 1


class CrashesVela(Conv):
    def forward(self, x):
        return self.conv(x)[:, :0].relu()


class Miscompiled(nn.Module):
    def __init__(self):
        super().__init__()
        self.miscompiled = nn.Conv2d(3, 4, 3, padding=1)

    def forward(self, x):
        return self.miscompiled(x)


def miscompiled():
    """A model and an input that are delegated fully, and come out wrong."""
    injected_fault.inject()
    return Miscompiled(), image()
